/* Runs a program, and prints the kernel's own count of its CPU time in µs and its peak memory in KiB. */
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count > 1 && fork() == 0) {
        execvp(words[1], words + 1);
        _exit(127);
    }
    int status = 1;
    struct rusage used;
    if (wait4(-1, &status, 0, &used) < 0 || status != 0) return 1;
    long seconds = used.ru_utime.tv_sec + used.ru_stime.tv_sec;
    printf("%ld %ld\n", seconds * 1000000 + used.ru_utime.tv_usec + used.ru_stime.tv_usec, used.ru_maxrss);
}
