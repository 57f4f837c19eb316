/* The records that the runtime shares with an export's tables. Linking replaces the prefix `model`. */
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"
/* Written for each export: the words of a frame, and the constants of the file formats. */
#include "constants.h"

/* The value of a formula whose arithmetic has overflowed. */
#define OVERFLOWED INT64_MIN

/* A size, fixed or free. `value` is the number, or the position of a free size, or the count of the operands.
 * One that the data decides has no value. */
struct formula {
    enum { NUMBER, SIZE, SUM, PRODUCT, QUOTIENT, POSITIVE, LARGEST, DECIDED } kind;
    int64_t value;
    const struct formula *operands;
};

/* A formula that messages may quote. */
struct extent {
    struct formula formula;
    const char *text;
};

/* A free size, with the axis that gives its value. */
struct size {
    const char *name, *range;
    int64_t least, most;
    int input, axis;
};

/* `left <= right`, or for an equation `left == right`. */
struct requirement {
    struct extent left, right;
    bool is_equation;
    const char *origin;
};

/* What the shapes of a call's inputs must satisfy. */
struct demands {
    int size_count, requirement_count;
    const struct size *sizes;
    const struct requirement *requirements;
    const struct extent *const *input_shapes;
};

/* A failed check leaves a value in the arena. Its message goes around that, unless `after` is NULL. */
struct check {
    struct formula offset;
    const char *before, *after;
};

struct plan {
    model_entry described;
    const char *accepted;
    int64_t (*step)(uint64_t *frame, int64_t first, int64_t last);
    int64_t setup_kernels, kernels;
    size_t constants_offset;
    const struct check *checks;
    struct demands demands;
    const struct extent *const *output_shapes;
    struct formula arena_bytes, scratch_bytes;
    /* The kernels' numbers of tasks, where those depend on the call. */
    int free_task_count;
    const struct formula *free_tasks;
    /* If it has control, what each variable needs as far as the inputs' shapes tell, and each thread of a block. */
    int variable_count;
    const struct formula *variable_bytes;
    struct formula block_scratch;
};

/* A step along a logical axis moves by `stride` cells, or by `columns` columns of the weight's panels. */
struct axis {
    size_t stride, columns;
};

/* A weight with a scale is described as f32. */
struct weight {
    model_tensor described;
    model_type stored;
    size_t offset;
    const struct axis *axes;
    size_t panel_width, panel_cells;
    bool is_row_major, is_updated, has_scale;
    size_t scale_offset;
};

/* The last four fields describe a narrow float, as `Encoding` does in formats/ir/dtypes.py. */
extern const struct type {
    const char *safetensors_name;
    size_t size;
    int fraction_bits, bias;
    unsigned overflow, nan;
} types[MODEL_TYPE_BOOL + 1];

/* The tables of one export. Its weights are the named ones, sorted by name. */
extern const struct program {
    const char *const *features;
    int plan_count, weight_count, most_ports, most_sizes, most_variables;
    const struct plan *plans;
    /* Of all the variants as one, and of all the evaluations, if they only split up ranges. Otherwise NULL. */
    const struct demands *joint_demands[2];
    const struct weight *weights;
    size_t weight_bytes, largest_weight_bytes, constant_bytes;
    uint64_t identity, checksum;
    int default_threads;
    bool is_parallel, has_state;
} program;
