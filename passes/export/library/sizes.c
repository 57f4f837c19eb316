/* Finds a call's entry, sizes, outputs and working memory from its shapes. It mirrors formats/ir/calls.py. */

_Static_assert(MODEL_MAX_RANK == MAX_RANK, "the header has the limit of the IR");

enum { PAGE = 4096 };
/* More than any machine has, and little enough that each thread's scratch can be added up without overflow. */
static const int64_t MOST_BYTES = INT64_C(1) << 48;

static bool is_modest(int64_t bytes) { return 0 <= bytes && bytes <= MOST_BYTES; }

static size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* OVERFLOWED spreads through arithmetic as a NaN does. */
static int64_t sum(int64_t a, int64_t b) {
    return a == OVERFLOWED || b == OVERFLOWED || __builtin_add_overflow(a, b, &a) ? OVERFLOWED : a;
}

static int64_t product(int64_t a, int64_t b) {
    return a == OVERFLOWED || b == OVERFLOWED || __builtin_mul_overflow(a, b, &a) ? OVERFLOWED : a;
}

static int64_t larger(int64_t a, int64_t b) { return a == OVERFLOWED || b == OVERFLOWED ? OVERFLOWED : a > b ? a : b; }

/* It rounds down, and a divisor below 1 counts as 1. */
static int64_t quotient(int64_t of, int64_t by) {
    if (of == OVERFLOWED || by == OVERFLOWED) return OVERFLOWED;
    return by < 1 ? of : of / by - (of % by < 0);
}

static int64_t value_at(const struct formula *formula, const int64_t *sizes) {
    if (formula->kind == NUMBER) return formula->value;
    if (formula->kind == SIZE) return sizes[formula->value];
    int64_t value = value_at(&formula->operands[0], sizes);
    if (formula->kind == POSITIVE) return value < 0 && value != OVERFLOWED ? 0 : value;
    for (int n = 1; n < formula->value; n++) {
        int64_t next = value_at(&formula->operands[n], sizes);
        if (formula->kind == LARGEST) value = larger(value, next);
        else value = (formula->kind == SUM ? sum : formula->kind == PRODUCT ? product : quotient)(value, next);
    }
    return value;
}

static bool depends_on(const struct formula *formula, int size) {
    if (!formula->operands) return formula->kind == SIZE && formula->value == size;
    for (int n = 0; n < formula->value; n++)
        if (depends_on(&formula->operands[n], size)) return true;
    return false;
}

/* One call of an entry. `sizes` has room for the most that any entry has. */
struct call {
    const struct plan *plan;
    const struct demands *demands;
    int64_t *sizes;
    /* Whole pages, once `measure` has run. Each thread has so much scratch. */
    size_t arena_bytes, scratch_bytes, block_scratch_bytes;
    /* Of all the variables, as far as the inputs' shapes tell, but for the scratch of blocks. */
    size_t variable_bytes;
};

static struct call call_of(int entry, int64_t *sizes) {
    return (struct call){.plan = &program.plans[entry], .demands = &program.plans[entry].demands, .sizes = sizes};
}

__attribute__((format(printf, 2, 3)))
static void append(model_error *error, const char *format, ...) {
    if (!error) return;
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

static void append_shape(model_error *error, const int64_t *shape, int rank) {
    append(error, "[");
    for (int axis = 0; axis < rank; axis++) append(error, "%s%lld", axis ? ", " : "", (long long)shape[axis]);
    append(error, "]");
}

/* Ends a message with the sizes that two formulas depend on, or with all of them if the formulas are NULL. */
static void append_sizes(model_error *error, const struct call *call, const struct formula *one,
                         const struct formula *other) {
    const char *before = ": ";
    for (int n = 0; n < call->demands->size_count && error; n++) {
        const struct size *size = &call->demands->sizes[n];
        if (one && !depends_on(one, n) && !depends_on(other, n)) continue;
        append(error, "%s%s is %lld in axis %d of the input %s", before, size->name, (long long)call->sizes[n],
               size->axis, call->plan->described.inputs[size->input].name);
        before = ", and ";
    }
}

/* As REQUIRE, for a `call` that does not fit. */
#define REQUIRE_OF_SIZES(condition, one, other, ...) \
    do { \
        if (condition) break; \
        fail(error, MODEL_ERROR_INPUT, __VA_ARGS__); \
        append_sizes(error, call, one, other); \
        return MODEL_ERROR_INPUT; \
    } while (0)

static model_status check_fixed_axes(const struct call *call, int input, const int64_t *shape, model_error *error) {
    const model_tensor *tensor = &call->plan->described.inputs[input];
    const struct extent *wanted = call->demands->input_shapes[input];
    REQUIRE(shape || !tensor->rank, ARGUMENT, "the shape of the input %s is NULL", tensor->name);
    bool fits = true;
    for (int axis = 0; axis < tensor->rank; axis++)
        fits &= wanted[axis].formula.kind != NUMBER || wanted[axis].formula.value == shape[axis];
    if (fits) return MODEL_SUCCESS;
    fail(error, MODEL_ERROR_INPUT, "the input %s has the shape ", tensor->name);
    append_shape(error, shape, tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++)
        append(error, axis ? ", %s" : ", and must have [%s", wanted[axis].text);
    append(error, "]");
    return MODEL_ERROR_INPUT;
}

/* Reads a call's sizes from its inputs' shapes, and checks all that is demanded of them. */
static model_status take_sizes(struct call *call, const int64_t *const shapes[], model_error *error) {
    const model_entry *entry = &call->plan->described;
    const struct demands *demands = call->demands;
    for (int n = 0; n < entry->input_count; n++) TRY(check_fixed_axes(call, n, shapes ? shapes[n] : NULL, error));
    for (int n = 0; n < demands->size_count; n++)
        call->sizes[n] = shapes[demands->sizes[n].input][demands->sizes[n].axis];
    for (int n = 0; n < entry->input_count; n++)
        for (int axis = 0; axis < entry->inputs[n].rank; axis++) {
            const struct extent *wanted = &demands->input_shapes[n][axis];
            REQUIRE_OF_SIZES(value_at(&wanted->formula, call->sizes) == shapes[n][axis], &wanted->formula,
                             &wanted->formula, "axis %d of the input %s is %lld, and must be %s", axis,
                             entry->inputs[n].name, (long long)shapes[n][axis], wanted->text);
        }
    for (int n = 0; n < demands->size_count; n++) {
        const struct size *size = &demands->sizes[n];
        const struct formula alone = {SIZE, n, NULL};
        REQUIRE_OF_SIZES(size->least <= call->sizes[n] && call->sizes[n] <= size->most, &alone, &alone,
                         "the size %s must lie in the range %s", size->name, size->range);
    }
    for (int n = 0; n < demands->requirement_count; n++) {
        const struct requirement *need = &demands->requirements[n];
        const struct formula *one = &need->left.formula, *other = &need->right.formula;
        long long left = value_at(one, call->sizes), right = value_at(other, call->sizes);
        REQUIRE_OF_SIZES(left != OVERFLOWED && right != OVERFLOWED, one, other, "%s would be too large", need->origin);
        REQUIRE_OF_SIZES(need->is_equation ? left == right : left <= right, one, other,
                         "%s needs %s to %s %s, and they are %lld and %lld", need->origin, need->left.text,
                         need->is_equation ? "equal" : "be at most", need->right.text, left, right);
    }
    return MODEL_SUCCESS;
}

/* An entry's ports are its inputs and then its outputs. */
static const model_tensor *port(const model_entry *entry, int number) {
    return number < entry->input_count ? &entry->inputs[number] : &entry->outputs[number - entry->input_count];
}

static bool is_decided(const struct plan *plan, int output) {
    for (int axis = 0; output >= 0 && axis < plan->described.outputs[output].rank; axis++)
        if (plan->output_shapes[output][axis].formula.kind == DECIDED) return true;
    return false;
}

static model_status shape_of_port(const struct call *call, int number, model_shape *shape, model_error *error) {
    const model_tensor *tensor = port(&call->plan->described, number);
    int output = number - call->plan->described.input_count;
    const struct extent *extents = output < 0 ? call->demands->input_shapes[number] : call->plan->output_shapes[output];
    int64_t cells = !is_decided(call->plan, output);
    for (int axis = 0; axis < tensor->rank; axis++) {
        bool is_known = extents[axis].formula.kind != DECIDED;
        shape->shape[axis] = is_known ? value_at(&extents[axis].formula, call->sizes) : -1;
        if (is_known) cells = product(cells, shape->shape[axis] < 0 ? OVERFLOWED : shape->shape[axis]);
    }
    int64_t bytes = product(cells, (int64_t)types[tensor->type].size);
    REQUIRE_OF_SIZES(is_modest(bytes), NULL, NULL, "the %s %s would be too large",
                     output < 0 ? "input" : "output", tensor->name);
    shape->rank = tensor->rank;
    shape->cells = (size_t)cells;
    shape->bytes = (size_t)bytes;
    return MODEL_SUCCESS;
}

static size_t expected_bytes(const struct call *call, size_t variable, int threads) {
    size_t bytes = (size_t)value_at(&call->plan->variable_bytes[variable], call->sizes);
    if (variable != WORKING_VARIABLE) return rounded_up(bytes, ALIGNMENT);
    return rounded_up(bytes, PAGE) + (size_t)threads * call->block_scratch_bytes;
}

/* Finds a call's working memory. Once that and its tasks are within bounds, so is all that the code works out. */
static model_status measure(struct call *call, model_error *error) {
    const struct plan *plan = call->plan;
    int64_t arena = value_at(&plan->arena_bytes, call->sizes), scratch = value_at(&plan->scratch_bytes, call->sizes);
    int64_t block_scratch = value_at(&plan->block_scratch, call->sizes);
    bool fits = is_modest(arena) && is_modest(scratch) && is_modest(block_scratch);
    call->variable_bytes = 0;
    for (int n = 0; n < plan->variable_count && fits; n++) {
        call->variable_bytes += expected_bytes(call, (size_t)n, 0);
        fits = is_modest(value_at(&plan->variable_bytes[n], call->sizes)) && is_modest((int64_t)call->variable_bytes);
    }
    REQUIRE_OF_SIZES(fits, NULL, NULL, "the working memory would be too large");
    for (int n = 0; n < plan->free_task_count; n++) {
        int64_t tasks = value_at(&plan->free_tasks[n], call->sizes);
        REQUIRE_OF_SIZES(tasks != OVERFLOWED && tasks <= MAX_TASKS, NULL, NULL, "a kernel would have over 2^30 tasks");
    }
    call->arena_bytes = rounded_up((size_t)arena, PAGE);
    call->scratch_bytes = rounded_up((size_t)scratch, PAGE);
    call->block_scratch_bytes = rounded_up((size_t)block_scratch, PAGE);
    return MODEL_SUCCESS;
}

static size_t arena_and_scratch(const struct call *call, int threads) {
    return call->arena_bytes + (size_t)threads * call->scratch_bytes;
}

static size_t working_bytes(const struct call *call, int threads) {
    return arena_and_scratch(call, threads) + call->variable_bytes + (size_t)threads * call->block_scratch_bytes;
}

static bool has_role(int entry, int evaluates) { return !program.plans[entry].described.evaluates == !evaluates; }

int model_find_entry(const int64_t *const shapes[], int evaluates) {
    int64_t sizes[program.most_sizes + 1];
    for (int n = 0; n < program.plan_count; n++) {
        struct call call = call_of(n, sizes);
        if (has_role(n, evaluates) && !take_sizes(&call, shapes, NULL)) return n;
    }
    return -1;
}

/* Says why no entry takes these shapes. */
static model_status refuse(const int64_t *const shapes[], int evaluates, model_error *error) {
    int first = 0;
    while (first < program.plan_count && !has_role(first, evaluates)) first++;
    REQUIRE(first < program.plan_count, ARGUMENT, "only a training step has an entry that evaluates");
    int64_t sizes[program.most_sizes + 1];
    struct call call = call_of(first, sizes);
    if ((call.demands = program.joint_demands[!!evaluates])) TRY(take_sizes(&call, shapes, error));
    fail(error, MODEL_ERROR_INPUT, "no variant takes ");
    for (int n = 0; n < call.plan->described.input_count; n++) {
        const model_tensor *input = &call.plan->described.inputs[n];
        REQUIRE((shapes && shapes[n]) || !input->rank, ARGUMENT, "the shape of the input %s is NULL", input->name);
        append(error, "%s%s: ", n ? ", " : "", input->name);
        append_shape(error, input->rank ? shapes[n] : NULL, input->rank);
    }
    for (int n = first; n < program.plan_count; n++)
        if (has_role(n, evaluates))
            append(error, "\n  %s takes %s", program.plans[n].described.name, program.plans[n].accepted);
    return MODEL_ERROR_INPUT;
}

model_status model_infer_shapes(const int64_t *const shapes[], int evaluates, int *entry, model_shape outputs[],
                                model_error *error) {
    REQUIRE(entry && outputs, ARGUMENT, "there is nowhere to put the entry or the outputs' shapes");
    if ((*entry = model_find_entry(shapes, evaluates)) < 0) return refuse(shapes, evaluates, error);
    int64_t sizes[program.most_sizes + 1];
    struct call call = call_of(*entry, sizes);
    TRY(take_sizes(&call, shapes, error));
    const int input_count = call.plan->described.input_count;
    model_shape input;
    for (int n = 0; n < input_count + call.plan->described.output_count; n++)
        TRY(shape_of_port(&call, n, n < input_count ? &input : &outputs[n - input_count], error));
    return measure(&call, error);
}
