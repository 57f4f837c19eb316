/* What the processor has. This file, like all the library's C, is compiled for the architecture's baseline. */

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the system must save, as bits of XCR0. */
enum { YMM = 0x06, ZMM = 0xE6 };
enum { OSXSAVE = 1 << 27 };

static const struct feature {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} features[] = {
    {"sse3", 1, 0, ECX, 0, 0},         {"ssse3", 1, 0, ECX, 9, 0},          {"cx16", 1, 0, ECX, 13, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},      {"sse4.2", 1, 0, ECX, 20, 0},        {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},      {"fma", 1, 0, ECX, 12, YMM},         {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},      {"bmi", 7, 0, EBX, 3, 0},            {"bmi2", 7, 0, EBX, 8, 0},
    {"avx2", 7, 0, EBX, 5, YMM},       {"lzcnt", 0x80000001, 0, ECX, 5, 0}, {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},  {"avx512cd", 7, 0, EBX, 28, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},  {"avx512fp16", 7, 0, EDX, 23, ZMM},  {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},    {"avx512vnni", 7, 0, ECX, 11, ZMM},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static bool is_present(const struct feature *feature) {
    unsigned saved = 0;
    if (cpuid(1, 0, ECX) & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return cpuid(feature->leaf, feature->subleaf, feature->word) >> feature->bit & 1 && !(feature->saved & ~saved);
}

/* MXCSR, whose low bits only record exceptions. */
enum { DEFAULT_MODE = 0x1F80, NOT_MODE = 0x3F };

static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }

#else
#include <sys/auxv.h>

static const struct feature {
    const char *name;
    unsigned long word, capabilities;
} features[] = {
    {"neon", AT_HWCAP, HWCAP_ASIMD},
    {"fullfp16", AT_HWCAP, HWCAP_FPHP | HWCAP_ASIMDHP},
    {"dotprod", AT_HWCAP, HWCAP_ASIMDDP},
    {"i8mm", AT_HWCAP2, HWCAP2_I8MM},
};

static bool is_present(const struct feature *feature) { return !(feature->capabilities & ~getauxval(feature->word)); }

/* FPCR. */
enum { DEFAULT_MODE = 0, NOT_MODE = 0 };

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

static bool has_feature(const char *name) {
    for (size_t n = 0; n < sizeof features / sizeof *features; n++)
        if (!strcmp(features[n].name, name)) return is_present(&features[n]);
    return false;
}

static model_status check_processor(model_error *error) {
    char missing[sizeof error->message] = "";
    for (const char *const *name = program.features; *name; name++) {
        size_t used = strlen(missing);
        if (!has_feature(*name)) snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", *name);
    }
    REQUIRE(!*missing, CPU,
            "the code needs instructions that this processor lacks: %s; compile it with a lower cpu.target", missing);
    return MODEL_SUCCESS;
}

static bool is_default_mode(uint64_t mode) { return (mode & ~(uint64_t)NOT_MODE) == DEFAULT_MODE; }
