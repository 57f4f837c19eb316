/* What the parts of the library share. They are compiled with the prefix `model`, which linking replaces. */
#pragma once
#define _GNU_SOURCE

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <sys/types.h>

#include "model.h"
/* Written for each export: the words of a frame, and the constants of the file formats. */
#include "constants.h"

/* A failed check leaves a value in the arena. Its message goes around that, unless `after` is NULL. */
struct check {
    size_t offset;
    const char *before, *after;
};

struct plan {
    model_entry described;
    int64_t (*step)(uint64_t *frame, int64_t first, int64_t last);
    int64_t setup_kernels, kernels;
    size_t constants_offset;
    const struct check *checks;
};

/* A step along a logical axis moves by `stride` cells, or by `columns` columns of the weight's panels. */
struct axis {
    size_t stride, columns;
};

/* `axes` is NULL if it is stored in row-major order. One with a scale is described as f32. */
struct weight {
    model_tensor described;
    model_type stored;
    size_t offset;
    const struct axis *axes;
    size_t panel_width, panel_cells;
    bool is_updated, has_scale;
    size_t scale_offset;
};

/* The last four describe a narrow float, as `Encoding` does in formats/dtypes.py. */
struct type {
    const char *safetensors_name;
    size_t size;
    int fraction_bits, bias;
    unsigned overflow, nan;
};

/* The tables of one export. Its weights are the named ones, sorted by name. */
extern const struct program {
    const char *const *features;
    int plan_count, weight_count, most_ports;
    const struct plan *plans;
    const struct weight *weights;
    size_t weight_bytes, constant_bytes, arena_bytes, scratch_bytes;
    uint64_t identity, checksum;
    int default_threads;
    bool is_parallel, has_state;
} program;

extern const struct type types[MODEL_TYPE_BOOL + 1];

struct worker {
    pthread_t thread;
    sem_t alarm;
    uint64_t *frame;
    int seat;
};

struct model_context {
    uint64_t *frame;
    char *weights, *constants, *arena;
    const void **ports;
    /* For each entry, whether its setup kernels have run since a weight was last assigned. */
    bool *prepared;
    bool borrows_weights;
    /* The cell of train.total_steps, if there is one, and the value that the options gave it. */
    int64_t *total_steps, chosen_total_steps;
    struct worker *workers;
    int started_workers;
    pid_t process;
    pthread_mutex_t turn;
    uint64_t callers_float_mode;
    void *mapping;
    size_t mapping_bytes;
};

/* context.c */
model_status fail(model_error *error, model_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void begin_turn(model_context *context);
void end_turn(model_context *context);

/* machine.c */
model_status check_processor(model_error *error);
/* Gives the mode that was in force. */
uint64_t use_default_float_mode(void);
void restore_float_mode(uint64_t mode);

/* limits.c */
int usable_cores(void);
size_t usable_memory(void);

/* workers.c */
model_status start_workers(model_context *context, int threads, model_error *error);
void stop_workers(model_context *context);

/* weights_file.c */
/* XXH64 with seed 0, of whole stripes. An array's checksum is that of its cells and then 1 to STRIPE zeros. */
enum { STRIPE = 32 };
struct hash {
    uint64_t lanes[4], bytes;
};
struct hash start_hash(void);
void hash_stripes(struct hash *hash, const char *data, size_t bytes);
uint64_t finish_array_checksum(struct hash *hash, const char *last_cells, size_t bytes);
model_status read_weights_file(const char *path, char *weights, model_error *error);
model_status check_weights_image(const char *image, size_t bytes, model_error *error);

/* cells.c */
const struct weight *find_weight(const char *name);
bool is_float(model_type type);
/* Copies `count` cells from the logical position `first` on, in the described type. */
void fetch_cells(const model_context *context, const struct weight *weight, size_t first, size_t count, char *values);
bool all_finite(model_type type, const char *values, size_t count);
/* The values are of the weight's own type, or both are floats. Only those that fit may be stored. */
bool values_fit(const struct weight *weight, model_type type, const char *values);
void store_values(model_context *context, const struct weight *weight, model_type type, const char *values);
model_status require_own_weights(const model_context *context, model_error *error);
