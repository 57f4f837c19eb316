/* Describes and calls entries, and reads and writes single weights. */

const model_entry *model_describe(int entry) {
    return entry >= 0 && entry < program.plan_count ? &program.plans[entry].described : NULL;
}

const model_tensor *model_describe_weight(int weight) {
    return weight >= 0 && weight < program.weight_count ? &program.weights[weight].described : NULL;
}

size_t model_type_size(model_type type) { return (unsigned)type <= MODEL_TYPE_BOOL ? types[type].size : 0; }

static model_status bind_ports(model_context *context, const struct call *call, const void *const inputs[],
                               void *const outputs[], model_error *error) {
    const model_entry *entry = &call->plan->described;
    const void **ports = context->ports;
    size_t *bytes = context->port_bytes;
    for (int n = 0; n < entry->input_count + entry->output_count; n++) {
        const model_tensor *tensor = port(entry, n);
        model_shape shape;
        TRY(shape_of_port(call, n, &shape, error));
        bytes[n] = shape.bytes;
        bool is_output = n >= entry->input_count;
        const char *kind = is_output ? "output" : "input";
        if (is_output) ports[n] = outputs ? outputs[n - entry->input_count] : NULL;
        else ports[n] = inputs ? inputs[n] : NULL;
        uintptr_t start = (uintptr_t)ports[n], end = start + bytes[n];
        REQUIRE(start || !bytes[n], ARGUMENT, "the %s %s is NULL", kind, tensor->name);
        REQUIRE(!(start & (types[tensor->type].size - 1)), ARGUMENT, "the %s %s is not aligned for its type", kind,
                tensor->name);
        /* A kernel may write an output before it has read all its inputs, or after it has checked their indices. */
        for (int m = 0; m < n && is_output && bytes[n]; m++) {
            bool overlaps = bytes[m] && start < (uintptr_t)ports[m] + bytes[m] && (uintptr_t)ports[m] < end;
            REQUIRE(!overlaps, ARGUMENT, "the output %s overlaps %s", tensor->name, port(entry, m)->name);
        }
    }
    return MODEL_SUCCESS;
}

static model_status run_kernels(model_context *context, const struct call *call, int64_t first, int64_t last,
                                model_error *error) {
    const char *arena = (const char *)context->frame[FRAME_ARENA];
    int64_t failed = call->plan->step(context->frame, first, last);
    if (!failed) return MODEL_SUCCESS;
    if (failed == NOT_GRANTED && call->plan->variable_count) {
        /* `grow` has written the message. The next call need not have as much as this one was given. */
        context->granted_bytes = 0;
        return MODEL_ERROR_RESOURCES;
    }
    const struct check *check = &call->plan->checks[failed - 1];
    if (!check->after) return fail(error, MODEL_ERROR_INPUT, "%s", check->before);
    long long value;
    memcpy(&value, arena + value_at(&check->offset, call->sizes), sizeof value);
    return fail(error, MODEL_ERROR_INPUT, "%s%lld%s", check->before, value, check->after);
}

static model_status run(model_context *context, struct call *call, model_error *error) {
    const struct plan *plan = call->plan;
    REQUIRE(!context->total_steps || *context->total_steps || plan->described.evaluates, ARGUMENT,
            "the learning rate decays over a number of steps that is not known: set options.total_steps");
    TRY(measure(call, error));
    char *arena = NULL;
    model_status lack = prepare_memory(context, call, &arena, error);
    if (lack) {
        append_sizes(error, call, NULL, NULL);
        return lack;
    }
    context->frame[FRAME_CONSTANTS] = (uintptr_t)(context->constants + plan->constants_offset);
    context->frame[FRAME_ARENA] = (uintptr_t)arena;
    context->frame[FRAME_SCRATCH] = (uintptr_t)(arena + call->arena_bytes);
    context->frame[FRAME_SCRATCH_STRIDE] = call->scratch_bytes;
    context->frame[FRAME_SIZES] = (uintptr_t)call->sizes;
    bool *is_prepared = &context->prepared[plan - program.plans];
    if (!*is_prepared) TRY(run_kernels(context, call, 0, plan->setup_kernels, error));
    *is_prepared = true;
    return run_kernels(context, call, plan->setup_kernels, plan->kernels, error);
}

static model_status new_output(const model_tensor *tensor, size_t bytes, void **output, model_error *error) {
    bool is_possible = bytes < (1 << 26) || bytes <= (size_t)process_limits().bytes;
    REQUIRE(is_possible && !posix_memalign(output, ALIGNMENT, bytes + !bytes), RESOURCES,
            "the output %s needs %zu bytes of memory, and there is not so much", tensor->name, bytes);
    return MODEL_SUCCESS;
}

/* Copies the decided outputs of the call that has just run. Their extents follow the first word of its arena. */
static model_status take_decided(model_context *context, const struct plan *plan, void *outputs[],
                                 model_shape results[], model_error *error) {
    const int64_t *extent = (const int64_t *)context->frame[FRAME_ARENA] + 1;
    model_status status = MODEL_SUCCESS;
    for (int n = 0; n < plan->described.output_count; n++) {
        if (!is_decided(plan, n)) continue;
        const model_tensor *tensor = &plan->described.outputs[n];
        model_shape *result = &results[n];
        size_t room = outputs[n] ? result->bytes : SIZE_MAX;
        *result = (model_shape){.rank = tensor->rank, .cells = 1};
        for (int axis = 0; axis < tensor->rank; axis++) result->cells *= (size_t)(result->shape[axis] = *extent++);
        result->bytes = result->cells * types[tensor->type].size;
        if (result->bytes > room)
            status = fail(error, MODEL_ERROR_RESOURCES, "the output %s needs %zu bytes, and was given %zu",
                          tensor->name, result->bytes, room);
        if (!status && !outputs[n]) status = new_output(tensor, result->bytes, &outputs[n], error);
        const void *cells = context->ports[plan->described.input_count + n];
        if (!status && result->bytes) memcpy(outputs[n], cells, result->bytes);
    }
    return status;
}

static model_status require_entry(const model_context *context, int entry, model_error *error) {
    REQUIRE(context, ARGUMENT, "the context is NULL");
    REQUIRE(model_describe(entry), ARGUMENT, "there is no entry %d: there are %d", entry, program.plan_count);
    return MODEL_SUCCESS;
}

/* With `results`, it finds the outputs' shapes, and memory for those that are NULL. */
static model_status call_entry(model_context *context, int entry, const int64_t *const shapes[],
                               const void *const inputs[], void *outputs[], model_shape results[],
                               model_error *error) {
    int64_t sizes[program.most_sizes + 1];
    struct call call = call_of(entry, sizes);
    const model_entry *described = &call.plan->described;
    REQUIRE(shapes || !call.demands->size_count, ARGUMENT,
            "the size %s is free, so give the inputs' shapes to call_with_shapes", call.demands->sizes[0].name);
    if (shapes) TRY(take_sizes(&call, shapes, error));
    for (int n = 0; n < described->output_count && results; n++) {
        if (is_decided(call.plan, n)) continue;
        TRY(shape_of_port(&call, described->input_count + n, &results[n], error));
        if (!outputs[n]) TRY(new_output(&described->outputs[n], results[n].bytes, &outputs[n], error));
    }
    begin_turn(context);
    model_status status = bind_ports(context, &call, inputs, outputs, error);
    if (!status) status = run(context, &call, error);
    if (!status && results) status = take_decided(context, call.plan, outputs, results, error);
    free_spills(context);
    end_turn(context);
    return status;
}

model_status model_run(model_context *context, int entry, const int64_t *const shapes[], const void *const inputs[],
                       void *outputs[], model_shape results[], model_error *error) {
    TRY(require_entry(context, entry, error));
    REQUIRE(outputs && results, ARGUMENT, "there is nowhere to put the outputs or their shapes");
    const int count = model_describe(entry)->output_count;
    void *arrays[count];
    memcpy(arrays, outputs, sizeof arrays);
    model_status status = call_entry(context, entry, shapes, inputs, arrays, results, error);
    for (int n = 0; n < count; n++) {
        if (!status) outputs[n] = arrays[n];
        else if (!outputs[n]) free(arrays[n]);
    }
    return status;
}

model_status model_call_with_shapes(model_context *context, int entry, const int64_t *const shapes[],
                                    const void *const inputs[], void *const outputs[], model_error *error) {
    TRY(require_entry(context, entry, error));
    REQUIRE(!model_describe(entry)->decides_shapes, ARGUMENT, "the data decides the shape of an output, so use run");
    return call_entry(context, entry, shapes, inputs, (void **)outputs, NULL, error);
}

model_status model_call(model_context *context, int entry, const void *const inputs[], void *const outputs[],
                        model_error *error) {
    return model_call_with_shapes(context, entry, NULL, inputs, outputs, error);
}

static model_status require_own_weights(const model_context *context, model_error *error) {
    REQUIRE(!context->borrows_weights, ARGUMENT, "this context only borrows its weights; create it with weights_path");
    return MODEL_SUCCESS;
}

static model_status check_transfer(const model_context *context, const char *name, const void *values, size_t bytes,
                                   model_error *error) {
    REQUIRE(context && name && values, ARGUMENT, "the context, the name or the array is NULL");
    REQUIRE(find_weight(name), ARGUMENT, "the program has no weight %s", name);
    size_t wanted = find_weight(name)->described.bytes;
    REQUIRE(bytes == wanted, ARGUMENT, "the weight %s has %zu bytes, not %zu", name, wanted, bytes);
    return MODEL_SUCCESS;
}

model_status model_read_weight(model_context *context, const char *name, void *values, size_t bytes,
                               model_error *error) {
    TRY(check_transfer(context, name, values, bytes, error));
    begin_turn(context);
    fetch_values(context, find_weight(name), values);
    end_turn(context);
    return MODEL_SUCCESS;
}

model_status model_write_weight(model_context *context, const char *name, const void *values, size_t bytes,
                                model_error *error) {
    TRY(check_transfer(context, name, values, bytes, error));
    TRY(require_own_weights(context, error));
    const struct weight *weight = find_weight(name);
    begin_turn(context);
    bool fits = values_fit(weight, weight->described.type, values);
    if (fits) store_values(context, weight, weight->described.type, values);
    end_turn(context);
    REQUIRE(fits, ARGUMENT, "a value overflows the type of the weight %s, or most underflow it", name);
    return MODEL_SUCCESS;
}
