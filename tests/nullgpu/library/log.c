/* The log: the file that the process has chosen, or else $NULLGPU_LOG/rank$RANK.jsonl. */
#include "nullgpu.h"

#include <fcntl.h>
#include <stdarg.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static pid_t owner; /* A forked process does not write to its parent's log. */

static void reopen(const char *path) {
    if (file >= 0) close(file);
    file = path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
    if (path && file < 0) perror(path);
    owner = getpid();
}

/* For ctypes. NULL ends the log. */
void nullgpu_log_to(const char *path) {
    pthread_mutex_lock(&lock);
    reopen(path);
    pthread_mutex_unlock(&lock);
}

void note(const char *kind, const char *name, const char *format, ...) {
    char *members, path[4096];
    pthread_mutex_lock(&lock);
    if (owner != getpid()) {
        const char *folder = getenv("NULLGPU_LOG"), *rank = getenv("RANK");
        snprintf(path, sizeof path, "%s/rank%s.jsonl", folder ? folder : "", rank ? rank : "0");
        reopen(folder ? path : NULL);
    }
    va_list values;
    va_start(values, format);
    if (file >= 0 && vasprintf(&members, format, values) >= 0) {
        dprintf(file, "{\"kind\":\"%s\",\"name\":\"%.400s\",\"thread\":%d%s}\n", kind, name,
                gettid(), members);
        free(members);
    }
    va_end(values);
    pthread_mutex_unlock(&lock);
}

/* For ctypes: a line of the caller's own, in its place among the others. */
void nullgpu_note(const char *kind, const char *name, const char *members) {
    note(kind, name, "%s", members);
}

long missing(const char *name) {
    fprintf(stderr, "nullgpu: there is no stand-in for %s\n", name);
    abort();
}
