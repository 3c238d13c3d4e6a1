/* Usage: fetch HOST. Prints the whole response to a plain GET. */
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int count, char **arguments) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = count == 2 ? getaddrinfo(arguments[1], "80", &hints, &found) : EAI_FAIL;
    if (error) {
        fprintf(stderr, "%s\n", gai_strerror(error));
        return 1;
    }
    int server = socket(found->ai_family, found->ai_socktype, 0);
    if (connect(server, found->ai_addr, found->ai_addrlen)) {
        perror("connect");
        return 2;
    }
    dprintf(server, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", arguments[1]);
    char buffer[4096];
    ssize_t size;
    while ((size = read(server, buffer, sizeof buffer)) > 0)
        fwrite(buffer, 1, size, stdout);
    return size < 0 ? 3 : 0;
}
