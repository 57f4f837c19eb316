/* Creates and destroys a context. All of one lies in a single block of memory. */

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, LINE = 8 * WORDS_PER_LINE };

static size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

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
    parts->arena = reserve(&end, program.arena_bytes, PAGE);
    parts->scratch = reserve(&end, threads * rounded_up(program.scratch_bytes, PAGE), PAGE);
    /* The frame has a line to spare, so that it can start on one. */
    void *frame = reserve(&end, 8 * FRAME_SEATS + (threads + 1) * LINE, LINE);
    parts->frame = (uint64_t *)rounded_up((uintptr_t)frame, LINE);
    parts->ports = reserve(&end, (size_t)program.most_ports * sizeof(void *), LINE);
    parts->workers = reserve(&end, (threads - 1) * sizeof(struct worker), LINE);
    parts->prepared = reserve(&end, (size_t)program.plan_count * sizeof(bool), LINE);
    return end;
}

/* Makes the choices that a context's size depends on, and gives that size. */
static size_t plan_context(model_context *planned, const model_options *options) {
    int asked = options->threads > 0 ? options->threads : program.default_threads;
    planned->threads = !program.is_parallel ? 1 : asked ? asked : (int)process_limits().cores;
    planned->borrows_weights = options->weights && !program.has_state;
    return place_parts(planned, 0) + rounded_up(sizeof *planned, LINE);
}

model_memory model_memory_needed(const model_options *options) {
    return (model_memory){plan_context(&(model_context){0}, options ? options : &(model_options){0}), ALIGNMENT};
}

static model_status check_options(const model_options *options, model_error *error) {
    REQUIRE(options && !options->weights_path != !options->weights, ARGUMENT,
            "the options need either weights_path or weights");
    REQUIRE(options->threads >= 0 && options->threads <= MAX_THREADS, ARGUMENT, "threads is %d, and must be 0 to %d",
            options->threads, MAX_THREADS);
    REQUIRE(((uintptr_t)options->memory | (uintptr_t)options->weights) % ALIGNMENT == 0, ARGUMENT,
            "memory and weights must be aligned to %d bytes", ALIGNMENT);
    REQUIRE(options->memory || !options->memory_bytes, ARGUMENT, "memory_bytes is set, but memory is NULL");
    REQUIRE(options->total_steps >= 0, ARGUMENT, "total_steps is negative");
    REQUIRE(!options->total_steps || find_weight(TOTAL_STEPS), ARGUMENT,
            "total_steps is set, but the program has no decay of unknown length");
    return MODEL_SUCCESS;
}

static model_status map_block(model_context *planned, size_t bytes, char **block, model_error *error) {
    /* Beyond the limit the mapping might succeed, and the kernel would then kill the process as it is filled. */
    size_t usable = (size_t)process_limits().bytes;
    REQUIRE(bytes <= usable, RESOURCES, "the context needs %zu bytes of memory, and this process may use %zu", bytes,
            usable);
    /* Streaming weights through small pages would miss the TLB at every turn, so a large block asks for huge ones. */
    bool is_huge = bytes >= HUGE_PAGE / 4;
    planned->mapping_bytes = bytes + (is_huge ? 2 * HUGE_PAGE : 0);
    planned->mapping = mmap(NULL, planned->mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(planned->mapping != MAP_FAILED, RESOURCES, "the context needs %zu bytes of memory: %m", bytes);
    if (is_huge) madvise(planned->mapping, planned->mapping_bytes, MADV_HUGEPAGE);
    *block = (char *)rounded_up((uintptr_t)planned->mapping, is_huge ? HUGE_PAGE : 1);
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
    context->frame[FRAME_ARENA] = (uintptr_t)context->arena;
    context->frame[FRAME_SCRATCH] = (uintptr_t)context->scratch;
    context->frame[FRAME_SCRATCH_STRIDE] = rounded_up(program.scratch_bytes, PAGE);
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
    if (!block) TRY(map_block(&planned, bytes, &block, error));

    model_context *context = (model_context *)place_parts(&planned, (uintptr_t)block);
    if (options->memory) memset(planned.constants, 0, (size_t)((char *)context - planned.constants));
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
    if (context->mapping) munmap(context->mapping, context->mapping_bytes);
}
