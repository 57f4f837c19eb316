/* The cores and the memory that this process may use. It mirrors formats/targets/host.py. */

/* Tests point it at a folder of their own. */
#ifndef ROOT
#define ROOT ""
#endif

struct limits {
    long long cores, bytes;
};

/* The first or second number of a file, or 0. A group with no limit says `max` or -1. */
static long long number_in(const char *folder, const char *name, int position) {
    char path[PATH_MAX];
    long long numbers[2] = {0, 0};
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    return position < count ? numbers[position] : 0;
}

/* Lowers a limit to a quota for each period, rounded up, if there is a quota. */
static void lower(long long *limit, long long quota, long long period) {
    if (quota > 0 && period > 0 && (quota - 1) / period < *limit) *limit = (quota - 1) / period + 1;
}

/* Applies the limits of a group and of all groups above it, in the files of cgroup v2 and of v1. */
static void apply_group(struct limits *limits, const char *hierarchy, const char *group) {
    char at[PATH_MAX];
    int mount = snprintf(at, sizeof at, ROOT "/sys/fs/cgroup/%.200s", hierarchy);
    /* A container may have only its own subtree mounted, which then lacks the start of the group's path. */
    for (;; group = strchrnul(group + 1, '/')) {
        snprintf(at + mount, sizeof at - (size_t)mount, "%s", group);
        if (!*group || !access(at, F_OK)) break;
    }
    for (char *end = strchr(at, '\0'); end; end = strrchr(at + mount, '/')) {
        *end = '\0';
        lower(&limits->cores, number_in(at, "cpu.max", 0), number_in(at, "cpu.max", 1));
        lower(&limits->cores, number_in(at, "cpu.cfs_quota_us", 0), number_in(at, "cpu.cfs_period_us", 0));
        lower(&limits->bytes, number_in(at, "memory.max", 0), 1);
        lower(&limits->bytes, number_in(at, "memory.limit_in_bytes", 0), 1);
    }
}

static struct limits process_limits(void) {
    struct limits limits = {MAX_THREADS, LLONG_MAX};
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    lower(&limits.cores, cores < 1 ? 1 : cores, 1);
    lower(&limits.bytes, (long long)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), 1);
    FILE *groups = fopen(ROOT "/proc/self/cgroup", "re");
    if (!groups) {
        apply_group(&limits, "", "");
        return limits;
    }
    /* Each line is `number:controllers:group`, and that of cgroup v2 names no controller. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        /* A hierarchy with several controllers is mounted under all their names together, or under each. */
        if (strchr(controllers, ',')) apply_group(&limits, controllers, group);
        while (controllers) apply_group(&limits, strsep(&controllers, ","), group);
    }
    fclose(groups);
    return limits;
}
