/* Earns the verdict that the first letter of its input stands for. It is C++ too. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int down(int n) {
    volatile char frame[100];
    frame[0] = 0;
    return n ? down(n - 1) + frame[0] : 42;
}

int main(void) {
    volatile int what = getchar();
    while (what == 't') {}
    if (what == 's') sleep(6000);
    if (what == 'm') {
        volatile char *held = (char *)malloc(100 << 20);
        for (int at = 0; at < 100 << 20; at += 4096) held[at] = 1;
    }
    while (what == 'o') printf("%1000d\n", 0);
    if (what == 'e') *(volatile int *)0 = 1;
    /* This takes more than the usual 8 MiB of stack. */
    printf("%d\n", what == 'w' ? 41 : down(what == 'r' ? 150000 : 0));
    return 0;
}
