/* The cores and the memory that this process may use. It mirrors formats/targets/host.py. */
#include "internal.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Tests point it at a folder of their own. */
#ifndef ROOT
#define ROOT ""
#endif

/* A group's limit, read from its folder. It is 0 or less if there is none. */
typedef long long limit_reader(const char *folder);

/* The first or second number of a file, or 0. */
static long long number_in(const char *folder, const char *name, int position) {
    char path[PATH_MAX];
    long long numbers[2] = {0, 0};
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    return position < count ? numbers[position] : 0;
}

static long long cpu_limit(const char *folder) {
    long long quota = number_in(folder, "cpu.max", 0), period = number_in(folder, "cpu.max", 1);
    if (!period) {
        quota = number_in(folder, "cpu.cfs_quota_us", 0);
        period = number_in(folder, "cpu.cfs_period_us", 0);
    }
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : 0;
}

static long long memory_limit(const char *folder) {
    long long limit = number_in(folder, "memory.max", 0);
    return limit ? limit : number_in(folder, "memory.limit_in_bytes", 0);
}

/* Lowers `least` to the limits of a group and of all groups above it. False if the hierarchy is not mounted. */
static bool lower_to_group(long long *least, const char *hierarchy, const char *group, limit_reader *limit_of) {
    char folder[PATH_MAX];
    int mount = snprintf(folder, sizeof folder, ROOT "/sys/fs/cgroup/%.200s", hierarchy);
    if (access(folder, F_OK)) return false;
    /* A container may have only its own subtree mounted, which then lacks the start of the group's path. */
    for (;; group = strchrnul(group + 1, '/')) {
        snprintf(folder + mount, sizeof folder - (size_t)mount, "%s", group);
        if (!*group || !access(folder, F_OK)) break;
    }
    for (;;) {
        long long limit = limit_of(folder);
        if (limit > 0 && limit < *least) *least = limit;
        char *last = strrchr(folder + mount, '/');
        if (!last) return true;
        *last = '\0';
    }
}

static bool lists(const char *controllers, const char *controller) {
    size_t length = strlen(controller);
    for (const char *at = controllers; (at = strstr(at, controller)); at += length)
        if ((at == controllers || at[-1] == ',') && (!at[length] || at[length] == ',')) return true;
    return false;
}

/* Each line is `number:controllers:group`, and that of cgroup v2 names no controller. */
static long long within_limits(long long least, const char *controller, limit_reader *limit_of) {
    FILE *groups = fopen(ROOT "/proc/self/cgroup", "re");
    if (!groups) {
        lower_to_group(&least, "", "", limit_of);
        return least;
    }
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group || (*controllers && !lists(controllers, controller))) continue;
        if (!lower_to_group(&least, controllers, group, limit_of)) lower_to_group(&least, controller, group, limit_of);
    }
    fclose(groups);
    return least;
}

int usable_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    return (int)within_limits(cores < 1 ? 1 : cores > MAX_THREADS ? MAX_THREADS : cores, "cpu", cpu_limit);
}

size_t usable_memory(void) {
    long long pages = sysconf(_SC_PHYS_PAGES);
    return (size_t)within_limits(pages > 0 ? pages * sysconf(_SC_PAGESIZE) : LLONG_MAX, "memory", memory_limit);
}
