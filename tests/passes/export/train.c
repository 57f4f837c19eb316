/* train DATA CHECKPOINT UNTIL TOTAL: resumes if it can, takes the examples in order, saves, and prints its accuracy. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

enum { BATCH = 32, PIXELS = 64, CLASSES = 10, MOST = 2000 };

static float images[MOST][PIXELS];
static int64_t labels[MOST];
static step_error error;

static void check(step_status status) {
    if (status) exit((fprintf(stderr, "%s\n", error.message), (int)status));
}

static size_t read_part(const char *folder, const char *name, void *cells, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    size_t count = fread(cells, size, MOST, file);
    fclose(file);
    return count;
}

static void call(step_context *context, int entry, size_t first, size_t count, void **outputs) {
    float *x = malloc(BATCH * sizeof *images);
    int64_t *y = malloc(BATCH * sizeof *y);
    for (size_t n = 0; n < BATCH; n++) {
        memcpy(x + n * PIXELS, images[(first + n) % count], sizeof *images);
        y[n] = labels[(first + n) % count];
    }
    const void *inputs[] = {[STEP_INPUT_X] = x, [STEP_INPUT_Y] = y};
    check(step_call(context, entry, inputs, outputs, &error));
    free(x);
    free(y);
}

int main(int count, char **words) {
    if (count != 5) return EXIT_FAILURE;
    /* From the heap, so that valgrind knows where it ends, and what has never been written. */
    step_options options = {.weights_path = "step.weights", .threads = 2, .total_steps = atoi(words[4])};
    step_memory needed = step_memory_needed(&options);
    if (posix_memalign(&options.memory, needed.alignment, options.memory_bytes = needed.bytes)) return EXIT_FAILURE;
    step_context *context;
    check(step_create(&context, &options, &error));
    step_status loaded = step_load_state(context, words[2], &error);
    check(loaded == STEP_ERROR_FILE ? STEP_SUCCESS : loaded);

    void *outputs[STEP_OUTPUTS];
    for (int n = 0; n < STEP_OUTPUTS; n++) outputs[n] = malloc(step_describe(STEP_ENTRY_MAIN)->outputs[n].bytes);
    size_t examples = read_part(words[1], "train.x", images, sizeof *images);
    read_part(words[1], "train.y", labels, sizeof *labels);
    int64_t step;
    check(step_read_weight(context, "train.step", &step, sizeof step, &error));
    for (; step < atoi(words[3]); step++) call(context, STEP_ENTRY_MAIN, (size_t)step * BATCH, examples, outputs);
    check(step_save_state(context, words[2], &error));

    examples = read_part(words[1], "held_out.x", images, sizeof *images);
    read_part(words[1], "held_out.y", labels, sizeof *labels);
    int right = 0;
    for (size_t n = 0; n < examples; n++) {
        if (n % BATCH == 0) call(context, STEP_ENTRY_MAIN_EVALUATION, n, examples, outputs);
        const float *logits = (float *)outputs[STEP_OUTPUT_LOGITS] + n % BATCH * CLASSES;
        int best = 0;
        for (int digit = 1; digit < CLASSES; digit++) best = logits[digit] > logits[best] ? digit : best;
        right += best == labels[n];
    }
    printf("%f\n", (double)right / (double)examples);

    step_destroy(context);
    for (int n = 0; n < STEP_OUTPUTS; n++) free(outputs[n]);
    free(options.memory);
    return 0;
}
