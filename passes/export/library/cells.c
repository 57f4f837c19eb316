/* Between a weight's values and the cells that hold them, as in weights.py and narrowing.py of formats/tensors. */

enum { LEAST_F32_EXPONENT = -126 };

static int compare_names(const void *name, const void *weight) {
    return strcmp(name, ((const struct weight *)weight)->described.name);
}

static const struct weight *find_weight(const char *name) {
    return bsearch(name, program.weights, (size_t)program.weight_count, sizeof *program.weights, compare_names);
}

static bool is_float(model_type type) { return type <= MODEL_TYPE_F64; }

/* Walks a weight's cells in logical order. */
struct cursor {
    const struct weight *weight;
    int64_t index[MAX_RANK];
    size_t cell, column;
};

/* Gives the cell's place among all the weights, in bytes, and moves on. */
static size_t advance(struct cursor *cursor) {
    const struct weight *weight = cursor->weight;
    size_t cell = cursor->cell, width = weight->panel_width;
    if (width) cell += cursor->column / width * weight->panel_cells + cursor->column % width;
    for (int n = weight->described.rank - 1; n >= 0; n--) {
        bool wraps = ++cursor->index[n] == weight->described.shape[n];
        size_t steps = wraps ? (size_t)(1 - cursor->index[n]) : 1;
        cursor->cell += steps * weight->axes[n].stride;
        cursor->column += steps * weight->axes[n].columns;
        if (!wraps) break;
        cursor->index[n] = 0;
    }
    return weight->offset + cell * types[weight->stored].size;
}

/* The value of a narrow float's pattern that has no sign. */
static double magnitude(const struct type *type, unsigned bits) {
    if (bits >= type->overflow) return bits == type->overflow && bits != type->nan ? INFINITY : NAN;
    int exponent = bits >> type->fraction_bits ? (int)(bits >> type->fraction_bits) : 1;
    return ldexp(bits - ((unsigned)(exponent - 1) << type->fraction_bits), exponent - type->bias - type->fraction_bits);
}

static unsigned nearest_pattern(const struct type *type, double size) {
    if (!isfinite(size)) return isnan(size) ? type->nan : type->overflow;
    int exponent = size && ilogb(size) + type->bias > 1 ? ilogb(size) + type->bias : 1;
    unsigned steps = (unsigned)nearbyint(ldexp(size, type->bias + type->fraction_bits - exponent));
    unsigned bits = steps + ((unsigned)(exponent - 1) << type->fraction_bits);
    return bits < type->overflow ? bits : type->overflow;
}

static double decode(model_type type, const char *cell) {
    union { double f64; float f32; unsigned bits; } read = {0};
    if (type == MODEL_TYPE_F64) return memcpy(&read, cell, 8), read.f64;
    if (type == MODEL_TYPE_F32) return memcpy(&read, cell, 4), read.f32;
    memcpy(&read, cell, types[type].size);
    unsigned sign = 1u << (8 * types[type].size - 1);
    return copysign(magnitude(&types[type], read.bits & ~sign), read.bits & sign ? -1 : 1);
}

/* Narrow types are reached through f32. */
static void encode(model_type type, double value, char *cell) {
    union { double f64; float f32; unsigned bits; } written = {value};
    if (type != MODEL_TYPE_F64) written.f32 = (float)value;
    if (type < MODEL_TYPE_F32) {
        unsigned sign = signbit(value) ? 1u << (8 * types[type].size - 1) : 0;
        written.bits = sign | nearest_pattern(&types[type], fabsf(written.f32));
    }
    memcpy(cell, &written, types[type].size);
}

static bool all_finite(model_type type, const char *values, size_t count) {
    for (size_t n = 0; n < count && is_float(type); n++)
        if (!isfinite(decode(type, values + n * types[type].size))) return false;
    return true;
}

/* The least power of two that brings every value into range. */
static double scale_for(const struct weight *weight, model_type type, const char *values) {
    if (!weight->has_scale) return 1;
    double largest = 0;
    for (size_t n = 0; n < weight->described.cells; n++) {
        float size = fabsf((float)decode(type, values + n * types[type].size));
        if (isfinite(size) && size > largest) largest = size;
    }
    const struct type *stored = &types[weight->stored];
    int exponent;
    double fraction = frexp(largest / magnitude(stored, stored->overflow - 1), &exponent);
    exponent -= fraction == 0.5;
    return ldexp(1, exponent > LEAST_F32_EXPONENT ? exponent : LEAST_F32_EXPONENT);
}

static bool converts(const struct weight *weight, model_type type) {
    return weight->has_scale || type != weight->stored;
}

/* False if a value overflows, or the weight is too small as a whole. Only floats may be of another type. */
static bool values_fit(const struct weight *weight, model_type type, const char *values) {
    if (!converts(weight, type)) return true;
    double scale = scale_for(weight, type, values), largest = 0;
    size_t given = 0, kept = 0, rounded = 0;
    for (size_t n = 0; n < weight->described.cells; n++) {
        char cell[8];
        double value = decode(type, values + n * types[type].size);
        encode(weight->stored, value / scale, cell);
        double held = decode(weight->stored, cell);
        if (!isfinite(held) && !isnan(value) && held != value) return false;
        given += value != 0;
        kept += held != 0;
        rounded += held != value;
        largest = isnan(held) ? INFINITY : fmax(largest, fabs(held));
    }
    const struct type *stored = &types[weight->stored];
    if (stored->size > 2) return true;
    bool loses_digits = !weight->has_scale && rounded && largest < magnitude(stored, 1u << stored->fraction_bits / 2);
    return 2 * kept >= given && !loses_digits;
}

/* The values must fit. */
static void store_values(model_context *context, const struct weight *weight, model_type type, const char *values) {
    size_t size = types[type].size, count = weight->described.cells;
    double scale = scale_for(weight, type, values);
    struct cursor cursor = {.weight = weight};
    if (converts(weight, type))
        for (size_t n = 0; n < count; n++)
            encode(weight->stored, decode(type, values + n * size) / scale, context->weights + advance(&cursor));
    else if (weight->is_row_major)
        memcpy(context->weights + weight->offset, values, count * size);
    else
        for (size_t n = 0; n < count; n++) memcpy(context->weights + advance(&cursor), values + n * size, size);
    if (weight->has_scale) encode(MODEL_TYPE_F32, scale, context->weights + weight->scale_offset);
    memset(context->prepared, 0, (size_t)program.plan_count * sizeof(bool));
}

/* Copies a weight in the type and the order that describe it. */
static void fetch_values(const model_context *context, const struct weight *weight, char *values) {
    size_t size = types[weight->described.type].size, count = weight->described.cells;
    double scale = weight->has_scale ? decode(MODEL_TYPE_F32, context->weights + weight->scale_offset) : 1;
    struct cursor cursor = {.weight = weight};
    if (weight->has_scale)
        for (size_t n = 0; n < count; n++, values += size)
            encode(MODEL_TYPE_F32, scale * decode(weight->stored, context->weights + advance(&cursor)), values);
    else if (weight->is_row_major)
        memcpy(values, context->weights + weight->offset, count * size);
    else
        for (size_t n = 0; n < count; n++) memcpy(values + n * size, context->weights + advance(&cursor), size);
}
