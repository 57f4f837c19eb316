/* Two exports in one program, called from several threads. It is C and C++, and uses names that each has inside.
 * With COUNTING, it is linked so that every allocation passes through here, and none may happen in a call. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"
#include "step.h"

int work, launch, step_0, program, types, fail;

static __thread int allocations;

#ifdef COUNTING
#define COUNTED(result, name, parameters, arguments) \
    result __real_##name parameters;                 \
    result __wrap_##name parameters { return allocations++, __real_##name arguments; }
COUNTED(void *, malloc, (size_t a), (a))
COUNTED(void *, calloc, (size_t a, size_t b), (a, b))
COUNTED(void *, realloc, (void *a, size_t b), (a, b))
COUNTED(void *, mmap, (void *a, size_t b, int c, int d, int e, long f), (a, b, c, d, e, f))
#endif

static net_context *shared;
static float image[3 * 6 * 6 * 5], digits[32 * 64];
static int64_t labels[32];

struct results {
    float logits[3 * 10], hidden[3 * 21], loss, tiny[3 * 6 * 6 * 5], digit_logits[32 * 10], losses[3];
};

static void *serve_and_train(void *argument) {
    struct results *got = (struct results *)argument;
    step_options options;
    memset(&options, 0, sizeof options);
    options.weights_path = "step.weights";
    options.total_steps = 10;
    options.threads = 2;
    step_context *own;
    assert(step_create(&own, &options, NULL) == STEP_SUCCESS);
    int before = allocations;
#ifdef COUNTING
    assert(before > 0);
#endif
    for (int n = 0; n < 3; n++) {
        double rate, norm;
        const void *inputs[] = {image, labels}, *batch[] = {digits, labels};
        void *outputs[] = {got->logits, got->hidden, &got->loss, got->tiny};
        void *step_outputs[] = {got->digit_logits, &got->losses[n], &rate, &norm};
        assert(net_call(shared, NET_ENTRY_BATCH_3, inputs, outputs, NULL) == NET_SUCCESS);
        assert(step_call(own, STEP_ENTRY_MAIN, batch, step_outputs, NULL) == STEP_SUCCESS);
    }
    assert(allocations == before);
    step_destroy(own);
    return NULL;
}

int main(void) {
    assert(NET_INPUT_INT == 0 && NET_INPUT_NAIVE_S_ERROR == 1);
    assert(NET_OUTPUT_A_B == 0 && NET_OUTPUT_A_B_1_1 == 1 && NET_OUTPUT_A_B_1 == 2 && NET_OUTPUT_3 == 3);
    for (int n = 0; n < 32 * 64; n++) digits[n] = image[n % 540] = (float)(n % 17) / 16;
    net_options options;
    memset(&options, 0, sizeof options);
    options.weights_path = "net.weights";
    assert(net_create(&shared, &options, NULL) == NET_SUCCESS);
    static struct results got[2];
    pthread_t other;
    assert(!pthread_create(&other, NULL, serve_and_train, &got[1]));
    serve_and_train(&got[0]);
    pthread_join(other, NULL);
    net_destroy(shared);
    assert(!memcmp(&got[0], &got[1], sizeof *got) && got->losses[2] < got->losses[0] && got->loss > 0);
    /* A flushed subnormal would have no bits. */
    assert(memcmp(&got->tiny[1], "\0\0\0", 4));
    return 0;
}
