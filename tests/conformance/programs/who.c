/* Prints what the C library makes of the sandbox's accounts and hosts. */
#include <arpa/inet.h>
#include <netdb.h>
#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    struct passwd *user = getpwuid(getuid());
    struct hostent *host = gethostbyname("localhost");
    if (!user || !host) return 1;
    printf("%s %s\n", user->pw_name, inet_ntoa(*(struct in_addr *)host->h_addr_list[0]));
}
