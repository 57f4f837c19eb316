/* The memory of an entry's variables, which its code asks for as it runs. formats/ir/objects.py has the protocol.
 *
 * A call starts with none. They take the working memory after the arena, one after another, and each takes at once
 * all that the inputs' shapes say that it will need. What data adds beyond that memory spills into blocks from the
 * system, and the next call's working memory is larger by so much.
 */

static void free_spills(model_context *context) {
    for (int n = 0; n < program.most_variables && context->has_spills; n++) unmap(&context->spills[n]);
    context->has_spills = false;
}

/* No variable has more than one, and variable 0 has none, so there is always one whose `start` is NULL. */
static struct block *spill_at(model_context *context, const char *start) {
    for (int n = 0; n < program.most_variables; n++)
        if (context->spills[n].start == start) return &context->spills[n];
    return NULL;
}

static model_status find_room(model_context *context, size_t bytes, char **found, model_error *error) {
    size_t left = (size_t)(context->room_end - context->room);
    if (bytes <= left) {
        *found = context->room;
        context->room += bytes;
        return MODEL_SUCCESS;
    }
    size_t given = context->bytes_before_working + context->working_bytes;
    REQUIRE(context->home.mapping, RESOURCES,
            "at the sizes that this call's data decides, the context needs at least %zu bytes, and was given %zu",
            given - left + bytes, given);
    size_t needed = context->home.bytes + context->overflow.bytes + bytes;
    for (int n = 0; n < program.most_variables; n++) needed += context->spills[n].bytes;
    struct block *spill = spill_at(context, NULL);
    TRY(map(spill, bytes, needed, error));
    context->has_spills = true;
    *found = spill->start;
    return MODEL_SUCCESS;
}

static model_status grant(model_context *context, const uint64_t *request, model_error *error) {
    uint64_t number = request[VARIABLE_ADDRESS], wanted = request[VARIABLE_CAPACITY];
    REQUIRE(wanted <= (uint64_t)MOST_BYTES, RESOURCES,
            "the sizes that this call's data decides need over 2^48 bytes of memory");
    uint64_t *variable = context->variables + VARIABLE_WORDS * number;
    size_t bytes = rounded_up(wanted, ALIGNMENT), expected = expected_bytes(context->call, number, context->threads);
    /* One that grows again doubles, so that copying it and what it leaves behind stay linear. */
    size_t ample = bytes <= expected ? expected : 2 * variable[VARIABLE_CAPACITY];
    char *memory, *old = (char *)variable[VARIABLE_MEMORY];
    if (ample > bytes && !find_room(context, ample, &memory, NULL)) bytes = ample;
    else TRY(find_room(context, bytes, &memory, error));
    if (request[VARIABLE_BYTES]) memcpy(memory, old, request[VARIABLE_BYTES]);
    struct block *spill = old && context->has_spills ? spill_at(context, old) : NULL;
    if (spill) unmap(spill);
    variable[VARIABLE_MEMORY] = (uintptr_t)memory;
    variable[VARIABLE_CAPACITY] = bytes;
    context->granted_bytes += bytes;
    return MODEL_SUCCESS;
}

static int64_t grow(uint64_t *frame) {
    uint64_t *table = (uint64_t *)frame[FRAME_VARIABLES];
    model_context *context = (model_context *)table[VARIABLE_MEMORY];
    return !table[VARIABLE_ADDRESS] || !grant(context, table, context->call_error);
}

/* Gives a call its arena, with room after it for the variables. */
static model_status prepare_memory(model_context *context, const struct call *call, char **arena, model_error *error) {
    size_t needed = working_bytes(call, context->threads), fixed = arena_and_scratch(call, context->threads);
    size_t as_before = fixed + context->granted_bytes;
    context->granted_bytes = 0;
    if (as_before <= needed || !context->home.mapping || find_working_memory(context, as_before, arena, NULL))
        TRY(find_working_memory(context, needed, arena, error));
    if (!call->plan->variable_count) return MODEL_SUCCESS;
    context->room = *arena + fixed;
    /* If `working` is empty, it may have the address of `overflow`. */
    context->room_end = *arena + (*arena == context->overflow.start ? context->overflow.bytes : context->working_bytes);
    context->call = call;
    context->call_error = error;
    memset(context->variables, 0, (size_t)call->plan->variable_count * VARIABLE_WORDS * sizeof(uint64_t));
    /* A request has no use for this word, so it leads `grow` back to the context. */
    context->variables[VARIABLE_MEMORY] = (uintptr_t)context;
    context->frame[FRAME_VARIABLES] = (uintptr_t)context->variables;
    context->frame[FRAME_GROW] = (uintptr_t)grow;
    return MODEL_SUCCESS;
}
