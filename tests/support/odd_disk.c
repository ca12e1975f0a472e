/* Preloaded, it makes the C library fail as it does on Lustre without locks, or on NFS with a full quota. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_refused(int fd) {
    const char *part = getenv("ODD_DISK_FULL_FOR");
    char link[64], path[4096] = {0};
    struct stat status;
    if (!part || !*part || (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY) return 0;
    if (fstat(fd, &status) || !S_ISREG(status.st_mode) || !status.st_size) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, part);
}

int close(int fd) {
    int refused = is_refused(fd);
    int result = syscall(SYS_close, fd);
    if (!refused) return result;
    errno = EDQUOT;
    return -1;
}

int fsync(int fd) {
    if (!is_refused(fd)) return syscall(SYS_fsync, fd);
    errno = EDQUOT;
    return -1;
}

int flock(int fd, int operation) {
    const char *off = getenv("ODD_DISK_NO_LOCKS");
    if (!off || !*off) return syscall(SYS_flock, fd, operation);
    errno = ENOSYS;
    return -1;
}
