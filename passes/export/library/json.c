#include "json.h"

#include <string.h>

enum { MAX_DEPTH = 64 };

static bool is_among(const struct json *json, const char *characters) {
    return !json->is_broken && json->at < json->end && *json->at && strchr(characters, *json->at);
}

static void skip_space(struct json *json) {
    while (is_among(json, " \t\r\n")) json->at++;
}

static bool take(struct json *json, const char *token) {
    size_t length = strlen(token);
    if (json->is_broken || (size_t)(json->end - json->at) < length || memcmp(json->at, token, length)) return false;
    json->at += length;
    return true;
}

bool json_at_end(struct json *json) {
    skip_space(json);
    return !json->is_broken && json->at == json->end;
}

bool json_accept(struct json *json, const char *token) {
    skip_space(json);
    return take(json, token);
}

static bool require(struct json *json, bool condition) {
    json->is_broken |= !condition;
    return !json->is_broken;
}

static unsigned code_unit(struct json *json) {
    unsigned unit = 0;
    for (int n = 0; n < 4 && require(json, is_among(json, "0123456789abcdefABCDEF")); n++, json->at++)
        unit = 16 * unit + (unsigned)(*json->at <= '9' ? *json->at - '0' : (*json->at | ' ') - 'a' + 10);
    return unit;
}

/* What follows a backslash. */
static unsigned escaped(struct json *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (is_among(json, letters)) return (unsigned)meanings[strchr(letters, *json->at++) - letters];
    require(json, take(json, "u"));
    unsigned high = code_unit(json);
    struct json ahead = *json;
    unsigned low = high >> 10 == 0xD800 >> 10 && take(&ahead, "\\u") ? code_unit(&ahead) : 0;
    if (low >> 10 != 0xDC00 >> 10) return high;
    *json = ahead;
    return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

/* A zero takes two bytes, so that it does not end the text. */
static char *put_utf8(char *out, unsigned code) {
    static const unsigned char leads[] = {0, 0xC0, 0xE0, 0xF0};
    int more = code && code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)(leads[more] | code >> 6 * more);
    while (more--) *out++ = (char)(0x80 | (code >> 6 * more & 0x3F));
    return out;
}

void json_string(struct json *json) {
    char *out = json->text;
    require(json, json_accept(json, "\""));
    while (!take(json, "\"") && require(json, json->at < json->end && *json->at)) {
        if (take(json, "\\")) out = put_utf8(out, escaped(json));
        else *out++ = *json->at++;
    }
    *out = 0;
}

uint64_t json_size(struct json *json) {
    uint64_t size = 0;
    skip_space(json);
    require(json, is_among(json, "0123456789"));
    while (is_among(json, "0123456789") && require(json, size < UINT64_MAX / 16))
        size = 10 * size + (uint64_t)(*json->at++ - '0');
    return size;
}

static bool has_more(struct json *json, int number, const char *opening, const char *closing) {
    if (!number) require(json, json_accept(json, opening));
    return !json_accept(json, closing) && require(json, !number || json_accept(json, ","));
}

bool json_item(struct json *json, int number) { return has_more(json, number, "[", "]"); }

bool json_member(struct json *json, int number) {
    if (!has_more(json, number, "{", "}")) return false;
    json_string(json);
    return require(json, json_accept(json, ":"));
}

static void skip_value(struct json *json, int depth) {
    static const char in_numbers[] = "+-.0123456789eE";
    skip_space(json);
    require(json, depth < MAX_DEPTH);
    if (is_among(json, "\""))
        json_string(json);
    else if (is_among(json, "{"))
        for (int n = 0; json_member(json, n); n++) skip_value(json, depth + 1);
    else if (is_among(json, "["))
        for (int n = 0; json_item(json, n); n++) skip_value(json, depth + 1);
    else if (is_among(json, in_numbers))
        while (is_among(json, in_numbers)) json->at++;
    else
        require(json, take(json, "null") || take(json, "true") || take(json, "false"));
}

void json_skip(struct json *json) { skip_value(json, 0); }
