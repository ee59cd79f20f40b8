#include "base/program.h"

#include <arpa/inet.h>
#include <langinfo.h>
#include <locale.h>
#include <malloc.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

bool is_terminal(FILE *stream)
{
    return isatty(fileno(stream));
}

bool stream_has_room(FILE *stream)
{
    return poll(&(struct pollfd){fileno(stream), POLLOUT}, 1, 0) > 0;
}

void return_free_memory(void)
{
    malloc_trim(0);
}

void return_large_blocks(void)
{
    mallopt(M_MMAP_THRESHOLD, 256 << 10);
}

void use_utf8_locale(void)
{
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

void signal_catch_once(int number, void (*handler)(int), bool resumes)
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESETHAND};
    action.sa_flags |= resumes ? SA_RESTART : 0;
    sigaction(number, &action, NULL);
}

bool signal_is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

static AddressKind kind_of_v4(struct in_addr address)
{
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET ? ADDRESS_LOOPBACK : ADDRESS_OTHER;
}

static AddressKind kind_of_v6(struct in6_addr address)
{
    return IN6_IS_ADDR_LOOPBACK(&address) ? ADDRESS_LOOPBACK : ADDRESS_OTHER;
}

AddressKind address_kind(const char *text)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, text, &v4) == 1)
        return kind_of_v4(v4);
    return inet_pton(AF_INET6, text, &v6) == 1 ? kind_of_v6(v6) : ADDRESS_INVALID;
}

AddressKind socket_address(int socket, uint16_t *port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {0}};
    getsockname(socket, &address.any, &(socklen_t){sizeof address});
    bool is_v6 = address.any.sa_family == AF_INET6;
    *port = ntohs(is_v6 ? address.v6.sin6_port : address.v4.sin_port);
    return is_v6 ? kind_of_v6(address.v6.sin6_addr) : kind_of_v4(address.v4.sin_addr);
}

void socket_send_promptly(int socket, int most_unsent)
{
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most_unsent, sizeof most_unsent);
}

bool socket_peer_has_left(int socket)
{
    return poll(&(struct pollfd){socket, POLLRDHUP}, 1, 0) > 0;
}

void socket_shut_down(int socket)
{
    shutdown(socket, SHUT_RDWR);
}
