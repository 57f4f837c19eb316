/* Made by `ocannlc export`, which replaces this file when it is run again.
 *
 * Link with libmodel.a or libmodel.so, and with -lm -lpthread. The library has no global state. Contexts are
 * independent, and calls on one context from several threads take turns.
 */
#ifndef MODEL_OCANNLC_H
#define MODEL_OCANNLC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* THE PROGRAM */

typedef enum {
    MODEL_SUCCESS = 0,
    MODEL_ERROR_ARGUMENT = 1,   /* A null, misaligned or overlapping array, or a wrong entry, name or size. */
    MODEL_ERROR_CPU = 2,        /* The processor lacks instructions that the code uses. */
    MODEL_ERROR_RESOURCES = 3,  /* Too little memory, or a thread cannot be started. */
    MODEL_ERROR_FILE = 4,       /* A file cannot be read or written. */
    MODEL_ERROR_WEIGHTS = 5,    /* The weights are damaged, or belong to another export. */
    MODEL_ERROR_CHECKPOINT = 6, /* A checkpoint is damaged, or does not fit the program. */
    MODEL_ERROR_INPUT = 7,      /* The shapes do not fit, or a check failed, as for an index out of range. */
    MODEL_ERROR_NOT_FINITE = 8  /* A training step's state holds an infinity or a NaN, so it was not saved. */
} model_status;

/* A function that fails fills in the one that it was given, unless that is NULL. */
typedef struct {
    char message[512];
} model_error;

/* The types up to F64 are floats, and those before F32 are passed as their bits. A BOOL is a byte of 0 or 1. */
typedef enum {
    MODEL_TYPE_E4M3, MODEL_TYPE_E5M2, MODEL_TYPE_F16, MODEL_TYPE_BF16, MODEL_TYPE_F32, MODEL_TYPE_F64,
    MODEL_TYPE_I8, MODEL_TYPE_I16, MODEL_TYPE_I32, MODEL_TYPE_I64,
    MODEL_TYPE_U8, MODEL_TYPE_U16, MODEL_TYPE_U32, MODEL_TYPE_U64, MODEL_TYPE_BOOL
} model_type;

/* The bytes of one cell. */
size_t model_type_size(model_type type);

/* A dense array in row-major order. Its name is UTF-8. A free axis is -1, and `cells` and `bytes` are then 0. */
typedef struct {
    const char *name;
    model_type type;
    int rank;
    const int64_t *shape;
    size_t cells, bytes;
} model_tensor;

/* One way to call the program. There is one for each variant, and in a training step one more that evaluates it. */
typedef struct {
    const char *name;
    int evaluates;
    int input_count, output_count;
    const model_tensor *inputs, *outputs;
    /* Shapes of the inputs that it takes, near those that it is tuned for. NULL if none were found. */
    const int64_t *const *example_shapes;
    /* Whether the data decides the shape of an output, so that only model_run can call it. */
    int decides_shapes;
} model_entry;

/* These count from 0, and give NULL past the end. */
const model_entry *model_describe(int entry);
const model_tensor *model_describe_weight(int weight);

/* The entry whose inputs have these shapes, or -1. Each shape has its input's rank. */
int model_find_entry(const int64_t *const shapes[], int evaluates);

#define MODEL_MAX_RANK 24

/* An array as one call has it. */
typedef struct {
    int rank;
    int64_t shape[MODEL_MAX_RANK];
    size_t cells, bytes;
} model_shape;

/* Finds that same entry, and the shape of each of its outputs. If there is none, the error says why.
 * An axis that the data decides is -1, and `cells` and `bytes` are then 0. */
model_status model_infer_shapes(const int64_t *const shapes[], int evaluates, int *entry, model_shape outputs[],
                                model_error *error);

/* Zero it, and then set `weights_path` or `weights`. */
typedef struct {
    /* The weights file, which is read into the context's memory and not used again. */
    const char *weights_path;
    /* Or its content, which must outlive the context. It is never written. A program without state uses it in
     * place, so contexts can share it, and then cannot change their weights. */
    const void *weights;
    size_t weights_bytes;
    /* Counting the caller's. 0 is the `threads` setting, if one was chosen, and else the usable cores. */
    int threads;
    /* Where the whole context is to live, or NULL for memory of its own. */
    void *memory;
    size_t memory_bytes;
    /* The length of a training step's rate decay, if `grad` was not told it. It overrides a checkpoint's. */
    int64_t total_steps;
} model_options;

/* What `memory` must be for these options. `weights` needs the same alignment. */
typedef struct {
    size_t bytes, alignment;
} model_memory;

/* The first is enough for the entries with fixed sizes. The second is also enough for inputs up to these shapes.
 * Tensors whose sizes the data decides need more, and take whatever `memory` has beyond this. */
model_memory model_memory_needed(const model_options *options);
model_status model_memory_needed_up_to(const model_options *options, const int64_t *const shapes[],
                                       model_memory *needed, model_error *error);

typedef struct model_context model_context;

/* On failure `*context` is NULL, which may be destroyed too. Destroying ends the threads: no call may be running. */
model_status model_create(model_context **context, const model_options *options, model_error *error);
void model_destroy(model_context *context);

/* Runs an entry, which in a training step is the whole step: forward, backward and update. It allocates nothing,
 * unless the data decides a size. Each array must be aligned for its type, and no output may overlap another array.
 * Large outputs are quickest on 64-byte boundaries. A call that fails changes no state, and its outputs mean
 * nothing. */
model_status model_call(model_context *context, int entry, const void *const inputs[], void *const outputs[],
                        model_error *error);

/* The same for an entry that may have free sizes. Each output needs the bytes that model_infer_shapes gives for these
 * shapes, and an empty array may be NULL. The working memory grows as needed, or else must fit in `options.memory`. */
model_status model_call_with_shapes(model_context *context, int entry, const int64_t *const shapes[],
                                    const void *const inputs[], void *const outputs[], model_error *error);

/* The same for any entry. It puts the outputs' shapes in `results`. Each output that is NULL becomes a new array, for
 * the caller to `free`, unless the call fails. If you give memory to an output whose shape the data decides, put its
 * size in that result's `bytes`. If such an output finds too little memory, the call fails, but its state has changed
 * and `results` says how much was needed. */
model_status model_run(model_context *context, int entry, const int64_t *const shapes[], const void *const inputs[],
                       void *outputs[], model_shape results[], model_error *error);

/* Copies a weight or a piece of state, in the type and shape that describe it. */
model_status model_read_weight(model_context *context, const char *name, void *values, size_t bytes,
                               model_error *error);
model_status model_write_weight(model_context *context, const char *name, const void *values, size_t bytes,
                                model_error *error);

/* All weights and state, as a checkpoint that `ocannlc train` also reads and writes. A save replaces the file whole
 * or not at all, and a load that fails changes nothing. */
model_status model_save_state(model_context *context, const char *path, model_error *error);
model_status model_load_state(model_context *context, const char *path, model_error *error);

#ifdef __cplusplus
}
#endif

#endif
