/* Describes and calls entries, and reads and writes single weights. */

const model_entry *model_describe(int entry) {
    return entry >= 0 && entry < program.plan_count ? &program.plans[entry].described : NULL;
}

const model_tensor *model_describe_weight(int weight) {
    return weight >= 0 && weight < program.weight_count ? &program.weights[weight].described : NULL;
}

static bool takes(const model_entry *entry, const int64_t *const shapes[]) {
    for (int n = 0; n < entry->input_count; n++)
        for (int axis = 0; axis < entry->inputs[n].rank; axis++)
            if (!shapes || !shapes[n] || shapes[n][axis] != entry->inputs[n].shape[axis]) return false;
    return true;
}

int model_find_entry(const int64_t *const shapes[], int evaluates) {
    for (int n = 0; n < program.plan_count; n++)
        if (!model_describe(n)->evaluates == !evaluates && takes(model_describe(n), shapes)) return n;
    return -1;
}

/* An entry's ports are its inputs and then its outputs. */
static const model_tensor *port(const model_entry *entry, int number) {
    return number < entry->input_count ? &entry->inputs[number] : &entry->outputs[number - entry->input_count];
}

static model_status bind_ports(const void **ports, const model_entry *entry, const void *const inputs[],
                               void *const outputs[], model_error *error) {
    for (int n = 0; n < entry->input_count + entry->output_count; n++) {
        const model_tensor *tensor = port(entry, n);
        bool is_output = n >= entry->input_count;
        const char *kind = is_output ? "output" : "input";
        if (is_output) ports[n] = outputs ? outputs[n - entry->input_count] : NULL;
        else ports[n] = inputs ? inputs[n] : NULL;
        uintptr_t start = (uintptr_t)ports[n], end = start + tensor->bytes;
        REQUIRE(start || !tensor->bytes, ARGUMENT, "the %s %s is NULL", kind, tensor->name);
        REQUIRE(!(start & (types[tensor->type].size - 1)), ARGUMENT, "the %s %s is not aligned for its type", kind,
                tensor->name);
        /* A kernel may write an output before it has read all its inputs, or after it has checked their indices. */
        for (int m = 0; m < n && is_output && tensor->bytes; m++) {
            const model_tensor *other = port(entry, m);
            bool overlaps = other->bytes && start < (uintptr_t)ports[m] + other->bytes && (uintptr_t)ports[m] < end;
            REQUIRE(!overlaps, ARGUMENT, "the output %s overlaps %s", tensor->name, other->name);
        }
    }
    return MODEL_SUCCESS;
}

static model_status run(model_context *context, int entry, model_error *error) {
    const struct plan *plan = &program.plans[entry];
    REQUIRE(!context->total_steps || *context->total_steps || plan->described.evaluates, ARGUMENT,
            "the learning rate decays over a number of steps that is not known: set options.total_steps");
    context->frame[FRAME_CONSTANTS] = (uintptr_t)(context->constants + plan->constants_offset);
    if (!context->prepared[entry]) plan->step(context->frame, 0, plan->setup_kernels);
    context->prepared[entry] = true;
    int64_t failed = plan->step(context->frame, plan->setup_kernels, plan->kernels);
    if (!failed) return MODEL_SUCCESS;
    const struct check *check = &plan->checks[failed - 1];
    if (!check->after) return fail(error, MODEL_ERROR_INPUT, "%s", check->before);
    long long value;
    memcpy(&value, context->arena + check->offset, sizeof value);
    return fail(error, MODEL_ERROR_INPUT, "%s%lld%s", check->before, value, check->after);
}

model_status model_call(model_context *context, int entry, const void *const inputs[], void *const outputs[],
                        model_error *error) {
    REQUIRE(context, ARGUMENT, "the context is NULL");
    REQUIRE(model_describe(entry), ARGUMENT, "there is no entry %d: there are %d", entry, program.plan_count);
    begin_turn(context);
    model_status status = bind_ports(context->ports, model_describe(entry), inputs, outputs, error);
    if (!status) status = run(context, entry, error);
    end_turn(context);
    return status;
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
