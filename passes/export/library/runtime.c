/* The runtime of an exported library. It is compiled as one unit, and each part may use those before it. */
#include "internal.h"

/* Memory from the system. `bytes` from `start` on are for use, and the rest is there to align them. */
struct block {
    char *mapping, *start;
    size_t mapped_bytes, bytes;
};

struct model_context {
    int threads, started_workers;
    /* Whether the weights lie in the caller's `options.weights`. Otherwise `image` holds the weights file. */
    bool borrows_weights;
    char *image, *weights, *constants;
    /* The working memory at the end of the context. Calls that need more take `overflow`, unless it is the caller's. */
    char *working;
    size_t working_bytes;
    struct block overflow;
    /* How many calls in a row have needed only a small part of `overflow`. */
    int small_calls;
    /* The table of variables, and the blocks of those that do not fit in the working memory from `room` on. */
    uint64_t *variables;
    struct block *spills;
    bool has_spills;
    char *room, *room_end;
    /* The call that is running, and all that its variables, or else the last call's, were given. */
    const struct call *call;
    model_error *call_error;
    size_t granted_bytes;
    uint64_t *frame;
    const void **ports;
    size_t *port_bytes;
    struct worker *workers;
    /* For each entry, whether its setup kernels have run since a weight was last assigned. */
    bool *prepared;
    /* The cell of train.total_steps, if there is one, and the value that the options gave it. */
    int64_t *total_steps, chosen_total_steps;
    /* The permission bits that a new checkpoint must not have, because a file that was read lacks them. */
    _Atomic mode_t private_bits;
    pid_t process;
    pthread_mutex_t turn;
    uint64_t callers_float_mode;
    /* Where the context lies. It is empty if that is in the caller's memory. */
    struct block home;
    size_t bytes_before_working;
};

__attribute__((format(printf, 3, 4)))
static model_status fail(model_error *error, model_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

/* These return from the calling function if something has failed. REQUIRE puts its message in the caller's `error`. */
#define REQUIRE(condition, code, ...) \
    do { if (!(condition)) return fail(error, MODEL_ERROR_##code, __VA_ARGS__); } while (0)
#define TRY(call) \
    do { model_status failure = (call); if (failure) return failure; } while (0)

#include "machine.c"
#include "limits.c"
#include "workers.c"
#include "files.c"
#include "cells.c"
#include "sizes.c"
#include "memory.c"
#include "variables.c"
#include "context.c"
#include "calls.c"
#include "json.c"
#include "load.c"
#include "save.c"
