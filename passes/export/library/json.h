/* Reads JSON from left to right. After a mistake `is_broken` is set, and every function does nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct json {
    const char *at, *end;
    /* The last string or key, as UTF-8. It needs one byte more than the whole input has. */
    char *text;
    bool is_broken;
};

bool json_at_end(struct json *json);
/* Takes the next token, if it is this one. */
bool json_accept(struct json *json, const char *token);
void json_string(struct json *json);
/* A whole number that is not negative. */
uint64_t json_size(struct json *json);
void json_skip(struct json *json);

/* `for (int n = 0; json_item(json, n); n++)` reads an array, and `json_member` an object and its keys. */
bool json_item(struct json *json, int number);
bool json_member(struct json *json, int number);
