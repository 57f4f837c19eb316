/* Speaks with a piper voice that was exported as `voice`. docs/guides/deploy.md shows how.
 *
 *     speak VOICE.weights OUT.wav ID...
 *
 * The ids stand for phonemes. NOISE=0 in the environment makes the speech the same every time.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "voice.h"

/* That of piper's medium and high voices. */
enum { SAMPLE_RATE = 22050 };
enum { PAUSE = 0, START = 1, END = 2 };

static void put(FILE *file, uint32_t value, int bytes) {
    for (int n = 0; n < bytes; n++) fputc((int)(value >> 8 * n & 255), file);
}

/* One channel of 16-bit samples. */
static int write_wav(const char *path, const float *samples, uint32_t count) {
    FILE *file = fopen(path, "wb");
    if (!file) return 0;
    fputs("RIFF", file), put(file, 36 + 2 * count, 4), fputs("WAVEfmt ", file), put(file, 16, 4);
    put(file, 1, 2), put(file, 1, 2), put(file, SAMPLE_RATE, 4), put(file, 2 * SAMPLE_RATE, 4);
    put(file, 2, 2), put(file, 16, 2), fputs("data", file), put(file, 2 * count, 4);
    for (uint32_t n = 0; n < count; n++) put(file, (uint32_t)lrintf(32767 * fmaxf(-1, fminf(samples[n], 1))), 2);
    int failed = ferror(file);
    return !fclose(file) && !failed;
}

int main(int argc, char **argv) {
    if (argc < 4) return fputs("usage: speak VOICE.weights OUT.wav ID...\n", stderr), 2;
    int64_t ids[2 * argc], length = 0;
    ids[length++] = START, ids[length++] = PAUSE;
    for (int n = 3; n < argc; n++) ids[length++] = atoll(argv[n]), ids[length++] = PAUSE;
    ids[length++] = END;

    /* The noise in the sound, the slowness, and the noise in the phonemes' lengths. */
    float noise = getenv("NOISE") ? strtof(getenv("NOISE"), NULL) : 1, scales[] = {0.667f * noise, 1, 0.333f * noise};
    const void *inputs[] = {
        [VOICE_INPUT_INPUT] = ids,
        [VOICE_INPUT_INPUT_LENGTHS] = &length,
        [VOICE_INPUT_SCALES] = scales,
    };
    const int64_t *shapes[] = {
        [VOICE_INPUT_INPUT] = (int64_t[]){1, length},
        [VOICE_INPUT_INPUT_LENGTHS] = (int64_t[]){1},
        [VOICE_INPUT_SCALES] = (int64_t[]){3},
    };

    /* The voice decides how long the sound is, so `voice_run` makes the array. */
    void *outputs[VOICE_OUTPUTS] = {0};
    voice_shape results[VOICE_OUTPUTS];
    voice_options options = {.weights_path = argv[1]};
    voice_context *context;
    voice_error error;
    int entry, status = voice_create(&context, &options, &error);
    if (!status) status = voice_infer_shapes(shapes, 0, &entry, results, &error);
    if (!status) status = voice_run(context, entry, shapes, inputs, outputs, results, &error);
    voice_destroy(context);
    if (status) fprintf(stderr, "%s\n", error.message);
    else if ((status = !write_wav(argv[2], outputs[0], (uint32_t)results[0].cells))) perror(argv[2]);
    for (int n = 0; n < VOICE_OUTPUTS; n++) free(outputs[n]);
    return status;
}
