/* Reads JSON from left to right, out of a C string that it overwrites. After a mistake it sees no more text. */

enum { MAX_DEPTH = 64 };

struct json {
    char *at;
    bool is_broken;
};

static bool json_require(struct json *json, bool condition) {
    if (!condition) *json = (struct json){"", true};
    return !json->is_broken;
}

static char json_peek(struct json *json) {
    json->at += strspn(json->at, " \t\r\n");
    return *json->at;
}

/* Takes the next token, if it is this one. */
static bool json_accept(struct json *json, const char *token) {
    if (!json_peek(json) || strncmp(json->at, token, strlen(token))) return false;
    json->at += strlen(token);
    return true;
}

/* Reads the `u00e9` of an escape. */
static unsigned code_unit(struct json *json) {
    if (!json_require(json, *json->at == 'u' && strspn(json->at + 1, "0123456789abcdefABCDEF") >= 4)) return '?';
    char digits[5] = {0};
    memcpy(digits, json->at + 1, 4);
    json->at += 5;
    return (unsigned)strtoul(digits, NULL, 16);
}

/* The character that follows a backslash. One beyond 16 bits is written as a pair of surrogates. */
static unsigned escaped(struct json *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (*json->at && strchr(letters, *json->at)) return (unsigned)meanings[strchr(letters, *json->at++) - letters];
    unsigned high = code_unit(json);
    struct json ahead = {json->at + 1, false};
    unsigned low = high >> 10 == 0xD800 >> 10 && *json->at == '\\' ? code_unit(&ahead) : 0;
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

/* A string is decoded where it lies, since no character is longer than its escape. */
static const char *json_string(struct json *json) {
    if (!json_require(json, json_accept(json, "\""))) return "";
    char *start = json->at, *out = start;
    for (char next; json_require(json, *json->at) && (next = *json->at++) != '"';) {
        if (next == '\\') out = put_utf8(out, escaped(json));
        else *out++ = next;
    }
    *out = '\0';
    return start;
}

/* A whole number that is not negative. One that is too large is UINT64_MAX. */
static uint64_t json_size(struct json *json) {
    char first = json_peek(json);
    return json_require(json, first >= '0' && first <= '9') ? strtoull(json->at, &json->at, 10) : 0;
}

/* `for (int n = 0; json_item(json, n, "[", "]"); n++)` goes through an array. */
static bool json_item(struct json *json, int number, const char *opening, const char *closing) {
    if (!number) json_require(json, json_accept(json, opening));
    return !json_accept(json, closing) && json_require(json, !number || json_accept(json, ","));
}

/* Goes through an object in the same way. It gives each member's key, and then NULL. */
static const char *json_key(struct json *json, int number) {
    if (!json_item(json, number, "{", "}")) return NULL;
    const char *key = json_string(json);
    return json_require(json, json_accept(json, ":")) ? key : NULL;
}

static void json_skip(struct json *json, int depth) {
    json_require(json, depth < MAX_DEPTH);
    char first = json_peek(json);
    size_t number = strspn(json->at, "+-.0123456789eE");
    if (first == '"') json_string(json);
    else if (first == '{') for (int n = 0; json_key(json, n); n++) json_skip(json, depth + 1);
    else if (first == '[') for (int n = 0; json_item(json, n, "[", "]"); n++) json_skip(json, depth + 1);
    else if (number) json->at += number;
    else json_require(json, json_accept(json, "null") || json_accept(json, "true") || json_accept(json, "false"));
}
