/* Creates, calls and destroys a context. All of one lies in a single block of memory. */
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, LINE = 8 * WORDS_PER_LINE };

model_status fail(model_error *error, model_status status, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
    }
    return status;
}

const model_entry *model_describe(int entry) {
    return entry >= 0 && entry < program.plan_count ? &program.plans[entry].described : NULL;
}

static bool takes(const model_entry *entry, const int64_t *const shapes[]) {
    for (int n = 0; n < entry->input_count; n++) {
        const model_tensor *input = &entry->inputs[n];
        for (int axis = 0; axis < input->rank; axis++)
            if (!shapes || !shapes[n] || shapes[n][axis] != input->shape[axis]) return false;
    }
    return true;
}

int model_find_entry(const int64_t *const shapes[], int evaluates) {
    for (int n = 0; n < program.plan_count; n++)
        if (!model_describe(n)->evaluates == !evaluates && takes(model_describe(n), shapes)) return n;
    return -1;
}

/* Where each part of a context lies in its block. The weights, if it holds them, come first. */
struct layout {
    int threads;
    bool borrows_weights;
    size_t constants, arena, scratch, scratch_stride, frame, context, ports, workers, prepared, end;
};

static size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static size_t reserve(size_t *end, size_t bytes, size_t unit) {
    size_t start = *end;
    *end += rounded_up(bytes, unit);
    return start;
}

static struct layout layout_for(const model_options *options) {
    int asked = options->threads > 0 ? options->threads : program.default_threads;
    struct layout at = {.threads = !program.is_parallel ? 1 : asked ? asked : usable_cores()};
    size_t threads = (size_t)at.threads;
    at.borrows_weights = options->weights && !program.has_state;
    at.scratch_stride = rounded_up(program.scratch_bytes, PAGE);
    reserve(&at.end, at.borrows_weights ? 0 : program.weight_bytes, PAGE);
    at.constants = reserve(&at.end, program.constant_bytes, PAGE);
    at.arena = reserve(&at.end, program.arena_bytes, PAGE);
    at.scratch = reserve(&at.end, threads * at.scratch_stride, PAGE);
    /* With a line to spare, so that it can start on one. */
    at.frame = reserve(&at.end, 8 * FRAME_SEATS + (threads + 1) * LINE, LINE);
    at.context = reserve(&at.end, sizeof(model_context), LINE);
    at.ports = reserve(&at.end, (size_t)program.most_ports * sizeof(void *), LINE);
    at.workers = reserve(&at.end, (threads - 1) * sizeof(struct worker), LINE);
    at.prepared = reserve(&at.end, (size_t)program.plan_count * sizeof(bool), LINE);
    return at;
}

model_memory model_memory_needed(const model_options *options) {
    return (model_memory){layout_for(options ? options : &(model_options){0}).end, ALIGNMENT};
}

static model_status check_options(const model_options *options, model_error *error) {
    if (!options || !options->weights_path == !options->weights)
        return fail(error, MODEL_ERROR_ARGUMENT, "the options need either weights_path or weights");
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return fail(error, MODEL_ERROR_ARGUMENT, "threads is %d, and must be 0 to %d", options->threads, MAX_THREADS);
    if (((uintptr_t)options->memory | (uintptr_t)options->weights) % ALIGNMENT)
        return fail(error, MODEL_ERROR_ARGUMENT, "memory and weights must be aligned to %d bytes", ALIGNMENT);
    if (!options->memory && options->memory_bytes)
        return fail(error, MODEL_ERROR_ARGUMENT, "memory_bytes is set, but memory is NULL");
    if (options->total_steps < 0) return fail(error, MODEL_ERROR_ARGUMENT, "total_steps is negative");
    if (options->total_steps && !find_weight(TOTAL_STEPS))
        return fail(error, MODEL_ERROR_ARGUMENT, "total_steps is set, but the program has no decay of unknown length");
    return MODEL_SUCCESS;
}

static model_context *context_in(char *block, const struct layout *at) {
    model_context *context = (model_context *)(block + at->context);
    context->weights = block;
    context->borrows_weights = at->borrows_weights;
    context->constants = block + at->constants;
    context->arena = block + at->arena;
    context->frame = (uint64_t *)rounded_up((uintptr_t)(block + at->frame), LINE);
    context->ports = (const void **)(block + at->ports);
    context->workers = (struct worker *)(block + at->workers);
    context->prepared = (bool *)(block + at->prepared);
    context->frame[FRAME_ARENA] = (uintptr_t)context->arena;
    context->frame[FRAME_SCRATCH] = (uintptr_t)(block + at->scratch);
    context->frame[FRAME_SCRATCH_STRIDE] = at->scratch_stride;
    context->frame[FRAME_PORTS] = (uintptr_t)context->ports;
    pthread_mutex_init(&context->turn, NULL);
    return context;
}

/* Streaming weights through small pages would miss the TLB at every turn, so a large block asks for huge ones. */
static model_context *mapped_context(const struct layout *at) {
    bool is_huge = at->end >= HUGE_PAGE / 4;
    size_t bytes = at->end + (is_huge ? 2 * HUGE_PAGE : 0);
    char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    if (is_huge) madvise(mapping, bytes, MADV_HUGEPAGE);
    model_context *context = context_in((char *)rounded_up((uintptr_t)mapping, is_huge ? HUGE_PAGE : 1), at);
    context->mapping = mapping;
    context->mapping_bytes = bytes;
    return context;
}

static model_status take_weights(model_context *context, const model_options *options, model_error *error) {
    model_status status = options->weights ? check_weights_image(options->weights, options->weights_bytes, error)
                                           : read_weights_file(options->weights_path, context->weights, error);
    if (status) return status;
    if (options->weights) {
        char *given = (char *)options->weights + WEIGHTS_HEADER_BYTES;
        context->weights = context->borrows_weights ? given : memcpy(context->weights, given, program.weight_bytes);
    }
    context->frame[FRAME_WEIGHTS] = (uintptr_t)context->weights;
    const struct weight *total = find_weight(TOTAL_STEPS);
    if (total && program.has_state) {
        context->total_steps = (int64_t *)(context->weights + total->offset);
        context->chosen_total_steps = options->total_steps;
        if (options->total_steps) *context->total_steps = options->total_steps;
    }
    return MODEL_SUCCESS;
}

model_status model_create(model_context **created, const model_options *options, model_error *error) {
    if (!created) return fail(error, MODEL_ERROR_ARGUMENT, "there is nowhere to put the context");
    *created = NULL;
    model_status status;
    if ((status = check_options(options, error)) || (status = check_processor(error))) return status;

    struct layout at = layout_for(options);
    model_context *context;
    if (options->memory) {
        if (options->memory_bytes < at.end)
            return fail(error, MODEL_ERROR_RESOURCES, "the context needs %zu bytes of memory, and was given %zu",
                        at.end, options->memory_bytes);
        memset((char *)options->memory + at.constants, 0, at.end - at.constants);
        context = context_in(options->memory, &at);
    } else if (at.end > usable_memory()) {
        /* The mapping might succeed, and the kernel would then kill the process as it is filled. */
        return fail(error, MODEL_ERROR_RESOURCES, "the context needs %zu bytes of memory, and this process may use %zu",
                    at.end, usable_memory());
    } else if (!(context = mapped_context(&at))) {
        return fail(error, MODEL_ERROR_RESOURCES, "the context needs %zu bytes of memory: %m", at.end);
    }
    if ((status = take_weights(context, options, error)) || (status = start_workers(context, at.threads, error)))
        model_destroy(context);
    else
        *created = context;
    return status;
}

void model_destroy(model_context *context) {
    if (!context) return;
    stop_workers(context);
    pthread_mutex_destroy(&context->turn);
    if (context->mapping) munmap(context->mapping, context->mapping_bytes);
}

void begin_turn(model_context *context) {
    pthread_mutex_lock(&context->turn);
    context->callers_float_mode = use_default_float_mode();
}

void end_turn(model_context *context) {
    restore_float_mode(context->callers_float_mode);
    pthread_mutex_unlock(&context->turn);
}

static model_status bind(const void **ports, const char *kind, const model_tensor *tensors, int count,
                         const void *const arrays[], model_error *error) {
    for (int n = 0; n < count; n++) {
        ports[n] = arrays ? arrays[n] : NULL;
        if (!ports[n] && tensors[n].bytes)
            return fail(error, MODEL_ERROR_ARGUMENT, "the %s %s is NULL", kind, tensors[n].name);
        if ((uintptr_t)ports[n] & (types[tensors[n].type].size - 1))
            return fail(error, MODEL_ERROR_ARGUMENT, "the %s %s is not aligned for its type", kind, tensors[n].name);
    }
    return MODEL_SUCCESS;
}

/* A kernel may write an output before it has read all its inputs, or after it has checked their indices. */
static model_status check_apart(const model_entry *entry, const void **ports, model_error *error) {
    const int inputs = entry->input_count;
    for (int n = 0; n < entry->output_count; n++) {
        const model_tensor *output = &entry->outputs[n];
        uintptr_t start = (uintptr_t)ports[inputs + n], end = start + output->bytes;
        for (int m = 0; m < inputs + n && output->bytes; m++) {
            const model_tensor *other = m < inputs ? &entry->inputs[m] : &entry->outputs[m - inputs];
            if (other->bytes && start < (uintptr_t)ports[m] + other->bytes && (uintptr_t)ports[m] < end)
                return fail(error, MODEL_ERROR_ARGUMENT, "the output %s overlaps %s", output->name, other->name);
        }
    }
    return MODEL_SUCCESS;
}

static model_status run(model_context *context, int entry, model_error *error) {
    const struct plan *plan = &program.plans[entry];
    if (context->total_steps && !*context->total_steps && !plan->described.evaluates)
        return fail(error, MODEL_ERROR_ARGUMENT,
                    "the learning rate decays over a number of steps that is not known: set options.total_steps");
    context->frame[FRAME_CONSTANTS] = (uintptr_t)(context->constants + plan->constants_offset);
    if (!context->prepared[entry]) {
        plan->step(context->frame, 0, plan->setup_kernels);
        context->prepared[entry] = true;
    }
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
    const model_entry *called = model_describe(entry);
    if (!context) return fail(error, MODEL_ERROR_ARGUMENT, "the context is NULL");
    if (!called)
        return fail(error, MODEL_ERROR_ARGUMENT, "there is no entry %d: there are %d", entry, program.plan_count);
    begin_turn(context);
    model_status status = bind(context->ports, "input", called->inputs, called->input_count, inputs, error);
    if (!status)
        status = bind(context->ports + called->input_count, "output", called->outputs, called->output_count,
                      (const void *const *)outputs, error);
    if (!status) status = check_apart(called, context->ports, error);
    if (!status) status = run(context, entry, error);
    end_turn(context);
    return status;
}
