/* The terminal, signals and sockets. Only the gander program has these: the library never does. */
#ifndef BASE_PROGRAM_H
#define BASE_PROGRAM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

bool is_terminal(FILE *stream);
bool stream_has_room(FILE *stream); /* Whether a line could be written without waiting. */

/* Gives the memory that malloc() keeps for reuse back to the system. */
void return_free_memory(void);

/* Makes free() give every large block back at once. Left to itself, malloc() comes to keep blocks
 * of up to 32 MiB among the small ones, where the gaps that they leave stay resident. */
void return_large_blocks(void);

/* Takes the user's locale for characters if that is UTF-8, and otherwise C.UTF-8. */
void use_utf8_locale(void);

/* Calls `handler` for the next such signal only. A call that the signal interrupts goes on if
 * `resumes`, and otherwise fails. */
void signal_catch_once(int number, void (*handler)(int), bool resumes);
bool signal_is_ignored(int number); /* As SIGHUP is under nohup. */

typedef enum AddressKind { ADDRESS_INVALID, ADDRESS_LOOPBACK, ADDRESS_OTHER } AddressKind;

AddressKind address_kind(const char *text);             /* Of an IPv4 or IPv6 address in numbers. */
AddressKind socket_address(int socket, uint16_t *port); /* Where it is bound. */

/* Makes a listening socket's connections send each write at once, and queue at most `most_unsent`
 * bytes in the kernel. */
void socket_send_promptly(int socket, int most_unsent);
bool socket_peer_has_left(int socket);
void socket_shut_down(int socket);

#endif
