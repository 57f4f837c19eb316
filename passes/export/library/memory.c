/* Memory from the system, and the working memory that follows a call's sizes as in ocannlc/runtime/native.py. */

enum { HUGE_PAGE = 2 << 20, SMALL_PART = 4, PATIENCE = 64 };

static void unmap(struct block *block) {
    struct block old = *block;
    *block = (struct block){0};
    if (old.mapping) munmap(old.mapping, old.mapped_bytes);
}

/* `needed` is all that the context will then use, which must be within the process's limit. */
static model_status map(struct block *block, size_t bytes, size_t needed, model_error *error) {
    /* Beyond the limit the mapping might succeed, and the kernel would then kill the process as it is filled. */
    size_t usable = (size_t)process_limits().bytes;
    REQUIRE(needed <= usable, RESOURCES, "the context needs %zu bytes of memory, and this process may use %zu", needed,
            usable);
    /* Streaming weights through small pages would miss the TLB at every turn, so a large block asks for huge ones. */
    bool is_huge = bytes >= HUGE_PAGE / 4;
    size_t mapped_bytes = bytes + (is_huge ? 2 * HUGE_PAGE : 0);
    char *mapping = mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED, RESOURCES, "the context needs %zu bytes of memory: %m", needed);
    if (is_huge) madvise(mapping, mapped_bytes, MADV_HUGEPAGE);
    char *start = (char *)rounded_up((uintptr_t)mapping, is_huge ? HUGE_PAGE : 1);
    *block = (struct block){mapping, start, mapped_bytes, bytes};
    return MODEL_SUCCESS;
}

/* It grows at once, and shrinks when many calls in a row have needed only a small part of it. */
static model_status find_working_memory(model_context *context, size_t bytes, char **found, model_error *error) {
    size_t beyond = bytes > context->working_bytes ? bytes : 0;
    REQUIRE(!beyond || context->home.mapping, RESOURCES, "the context needs %zu bytes of memory, and was given %zu",
            context->bytes_before_working + bytes, context->bytes_before_working + context->working_bytes);
    context->small_calls = SMALL_PART * beyond < context->overflow.bytes ? context->small_calls + 1 : 0;
    if (beyond > context->overflow.bytes || context->small_calls > PATIENCE) {
        unmap(&context->overflow);
        context->small_calls = 0;
        /* Untouched pages cost nothing, and spare a growing cache a new block at every call. */
        if (beyond) TRY(map(&context->overflow, beyond + beyond / 4, context->home.bytes + beyond, error));
    }
    *found = beyond ? context->overflow.start : context->working;
    return MODEL_SUCCESS;
}
