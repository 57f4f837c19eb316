/* The C side of export_timing.py. Each function returns NULL, or what went wrong. */
#include "model.h"

static model_context *context;
static model_error error;

const char *load(const char *weights) {
    model_destroy(context);
    return model_create(&context, &(model_options){.weights_path = weights}, &error) ? error.message : NULL;
}

const char *call(const void *const *inputs, void *const *outputs, int times) {
    while (times--)
        if (model_call(context, 0, inputs, outputs, &error)) return error.message;
    return NULL;
}
