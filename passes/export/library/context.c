/* Creates and destroys a context. It lies in one block of memory, which ends in its working memory. */

enum { LINE = 8 * WORDS_PER_LINE };

static void *reserve(uintptr_t *end, size_t bytes, size_t unit) {
    void *start = (void *)*end;
    *end += rounded_up(bytes, unit);
    return start;
}

/* Places the parts of a context from an address on, and gives their end. The context itself goes there. */
static uintptr_t place_parts(model_context *parts, uintptr_t end) {
    size_t threads = (size_t)parts->threads;
    parts->image = reserve(&end, parts->borrows_weights ? 0 : WEIGHTS_HEADER_BYTES + program.weight_bytes, PAGE);
    parts->constants = reserve(&end, program.constant_bytes, PAGE);
    /* The frame has a line to spare, so that it can start on one. */
    void *frame = reserve(&end, 8 * FRAME_SEATS + (threads + 1) * LINE, LINE);
    parts->frame = (uint64_t *)rounded_up((uintptr_t)frame, LINE);
    parts->ports = reserve(&end, (size_t)program.most_ports * sizeof(void *), LINE);
    parts->port_bytes = reserve(&end, (size_t)program.most_ports * sizeof(size_t), LINE);
    parts->variables = reserve(&end, (size_t)program.most_variables * VARIABLE_WORDS * sizeof(uint64_t), LINE);
    parts->spills = reserve(&end, (size_t)program.most_variables * sizeof(struct block), LINE);
    parts->workers = reserve(&end, (threads - 1) * sizeof(struct worker), LINE);
    parts->prepared = reserve(&end, (size_t)program.plan_count * sizeof(bool), LINE);
    return end;
}

/* Makes the choices that a context's size depends on, and gives that size. */
static size_t plan_context(model_context *planned, const model_options *options) {
    int asked = options->threads > 0 ? options->threads : program.default_threads;
    planned->threads = !program.is_parallel ? 1 : asked ? asked : (int)process_limits().cores;
    planned->borrows_weights = options->weights && !program.has_state;
    planned->bytes_before_working = rounded_up(place_parts(planned, 0) + sizeof *planned, PAGE);
    size_t most = 0;
    for (int n = 0; n < program.plan_count; n++) {
        struct call call = call_of(n, NULL);
        if (call.demands->size_count) continue;
        /* More than any process may have stands for an entry that is too large. */
        size_t bytes = measure(&call, NULL) ? (size_t)MOST_BYTES : working_bytes(&call, planned->threads);
        if (bytes > most) most = bytes;
    }
    return planned->bytes_before_working + most;
}

model_memory model_memory_needed(const model_options *options) {
    return (model_memory){plan_context(&(model_context){0}, options ? options : &(model_options){0}), ALIGNMENT};
}

static model_status check_threads(int threads, model_error *error) {
    REQUIRE(threads >= 0 && threads <= MAX_THREADS, ARGUMENT, "threads is %d, and must be 0 to %d", threads,
            MAX_THREADS);
    return MODEL_SUCCESS;
}

/* Gives a call its entry's largest sizes within these shapes, or is false if the entry takes none that small. */
static bool take_largest_sizes(struct call *call, const int64_t *const shapes[]) {
    for (int n = 0; n < call->demands->size_count; n++) {
        const struct size *size = &call->demands->sizes[n];
        int64_t given = shapes[size->input][size->axis];
        if (given < size->least) return false;
        call->sizes[n] = given < size->most ? given : size->most;
    }
    return true;
}

model_status model_memory_needed_up_to(const model_options *options, const int64_t *const shapes[],
                                       model_memory *needed, model_error *error) {
    REQUIRE(options && needed, ARGUMENT, "the options are NULL, or there is nowhere to put the result");
    TRY(check_threads(options->threads, error));
    if (model_find_entry(shapes, 0) < 0) return refuse(shapes, 0, error);
    model_context planned = {0};
    size_t most = plan_context(&planned, options);
    /* A variant for smaller sizes has another schedule, which may need more. */
    for (int n = 0; n < program.plan_count; n++) {
        int64_t sizes[program.most_sizes + 1];
        struct call call = call_of(n, sizes);
        if (!take_largest_sizes(&call, shapes)) continue;
        TRY(measure(&call, error));
        size_t bytes = planned.bytes_before_working + working_bytes(&call, planned.threads);
        if (bytes > most) most = bytes;
    }
    *needed = (model_memory){most, ALIGNMENT};
    return MODEL_SUCCESS;
}

static model_status check_options(const model_options *options, model_error *error) {
    REQUIRE(options && !options->weights_path != !options->weights, ARGUMENT,
            "the options need either weights_path or weights");
    TRY(check_threads(options->threads, error));
    REQUIRE(((uintptr_t)options->memory | (uintptr_t)options->weights) % ALIGNMENT == 0, ARGUMENT,
            "memory and weights must be aligned to %d bytes", ALIGNMENT);
    REQUIRE(options->memory || !options->memory_bytes, ARGUMENT, "memory_bytes is set, but memory is NULL");
    REQUIRE(options->total_steps >= 0, ARGUMENT, "total_steps is negative");
    REQUIRE(!options->total_steps || find_weight(TOTAL_STEPS), ARGUMENT,
            "total_steps is set, but the program has no decay of unknown length");
    return MODEL_SUCCESS;
}

/* Takes the weights, fills in the frame, and starts the threads. */
static model_status start(model_context *context, const model_options *options, model_error *error) {
    TRY(options->weights ? check_weights("options.weights", options->weights, options->weights_bytes, error)
                         : read_weights_file(context, options->weights_path, error));
    if (context->borrows_weights) context->image = (char *)options->weights;
    else if (options->weights) memcpy(context->image, options->weights, options->weights_bytes);
    context->weights = context->image + WEIGHTS_HEADER_BYTES;
    const struct weight *total = find_weight(TOTAL_STEPS);
    if (total && program.has_state) {
        context->total_steps = (int64_t *)(context->weights + total->offset);
        context->chosen_total_steps = options->total_steps;
        if (options->total_steps) *context->total_steps = options->total_steps;
    }
    context->frame[FRAME_WEIGHTS] = (uintptr_t)context->weights;
    context->frame[FRAME_PORTS] = (uintptr_t)context->ports;
    return start_workers(context, error);
}

model_status model_create(model_context **created, const model_options *options, model_error *error) {
    REQUIRE(created, ARGUMENT, "there is nowhere to put the context");
    *created = NULL;
    TRY(check_options(options, error));
    TRY(check_processor(error));
    model_context planned = {0};
    size_t bytes = plan_context(&planned, options);
    char *block = options->memory;
    REQUIRE(!block || options->memory_bytes >= bytes, RESOURCES,
            "the context needs %zu bytes of memory, and was given %zu", bytes, options->memory_bytes);
    if (!block) {
        TRY(map(&planned.home, bytes, bytes, error));
        block = planned.home.start;
    }

    model_context *context = (model_context *)place_parts(&planned, (uintptr_t)block);
    planned.working = block + planned.bytes_before_working;
    planned.working_bytes = (options->memory ? options->memory_bytes : bytes) - planned.bytes_before_working;
    if (options->memory) memset(planned.constants, 0, (size_t)(block + bytes - planned.constants));
    memcpy(context, &planned, sizeof planned);
    pthread_mutex_init(&context->turn, NULL);
    model_status status = start(context, options, error);
    if (status) model_destroy(context);
    else *created = context;
    return status;
}

void model_destroy(model_context *context) {
    if (!context) return;
    stop_workers(context);
    pthread_mutex_destroy(&context->turn);
    unmap(&context->overflow);
    unmap(&context->home);
}
