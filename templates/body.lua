-- Reads a request's model, and what tells its conversation from others. Written by inferfleet.
-- HAProxy's own json_query finds nothing after deep nesting or in a string with escapes, and does
-- not notice a second "model". Every search here takes linear time.

local byte, find, match, sub = string.byte, string.find, string.match, string.sub
local QUOTE, BACKSLASH, COMMA = byte('"\\,', 1, 3)
local OBJECT, ARRAY = byte("{[", 1, 2)
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }
-- A name of 256 characters, each written as two \u escapes.
local MAX_NAME = 256 * 12 + 2
local CONVERSATION = { prompt_cache_key = true, messages = true, input = true, prompt = true }
local MAX_HEADERS, PREFIX = 4096, 1024

local function after_space(body, at)
    return assert(find(body, "%S", at))
end

local function string_end(body, at)
    repeat
        at = assert(find(body, '"', at + 1, true))
        local before = at - 1
        while byte(body, before) == BACKSLASH do
            before = before - 1
        end
    until (at - before) % 2 == 1
    return at
end

local function value_end(body, at)
    local mark, depth = byte(body, at), 0
    if mark ~= QUOTE and mark ~= OBJECT and mark ~= ARRAY then
        return assert(find(body, "[],}]", at)) - 1
    end
    at = at - 1
    repeat
        at = assert(find(body, '[]["}{]', at + 1))
        mark = byte(body, at)
        if mark == QUOTE then
            at = string_end(body, at)
        else
            depth = depth + ((mark == OBJECT or mark == ARRAY) and 1 or -1)
        end
    until depth == 0
    return at
end

-- A short string's text. Any other value gives nil.
local function text_of(body, first, last)
    if byte(body, first) ~= QUOTE or last - first >= MAX_NAME then
        return nil
    end
    local text, high = sub(body, first + 1, last - 1), nil
    return (text:gsub("\\(.)(%x?%x?%x?%x?)", function(letter, digits)
        if letter ~= "u" then
            return (ESCAPES[letter] or letter) .. digits
        end
        local code = assert(tonumber(digits, 16))
        if code >= 0xD800 and code < 0xDC00 then
            high = code
            return ""
        end
        code, high = high and 0x10000 + (high - 0xD800) * 0x400 + code - 0xDC00 or code, nil
        return utf8.char(code)
    end))
end

-- Iterates over an object's members, or an array's: the value's first and last byte, and its name.
local function members(body, at)
    local has_names = byte(body, at) == OBJECT
    assert(has_names or byte(body, at) == ARRAY)
    local has_more = not find(body, "^%s*[]}]", at + 1)
    return function()
        if not has_more then
            return nil
        end
        local first, name = after_space(body, at + 1), nil
        if has_names then
            local last = string_end(body, first)
            name = text_of(body, first, last)
            first = assert(match(body, "^%s*:%s*()", last + 1))
        end
        local last = value_end(body, first)
        at = after_space(body, last + 1)
        has_more = byte(body, at) == COMMA
        return first, last, name
    end
end

local function is_from_user(body, at)
    for first, last, name in members(body, at) do
        if name == "role" then
            return text_of(body, first, last) == "user"
        end
    end
end

-- What stays the same from turn to turn. The first message alone may be everyone's system prompt.
local function opening(body, start, finish)
    if find(body, "^%[%s*{", start) then
        for first, last in members(body, start) do
            if is_from_user(body, first) then
                return sub(body, start, last)
            end
        end
    end
    return sub(body, start, math.min(finish, start + PREFIX))
end

local function read_json(body, has_affinity)
    local values, models = {}, {}
    for first, last, name in members(body, assert(match(body, "^\xEF?\xBB?\xBF?%s*(){"))) do
        if name == "model" then
            assert(#models == 0)
            models[#models + 1] = text_of(body, first, last) or ""
        elseif CONVERSATION[name] and not find(body, "^null", first) then
            values[name] = { first, last }
        end
    end
    local span = values.prompt_cache_key or values.messages or values.input or values.prompt
    if not (has_affinity and span) then
        return models
    end
    -- Whether the messages are well formed is for the engine to say.
    local has_opening, text = pcall(opening, body, span[1], span[2])
    return models, has_opening and text
end

local function read_multipart(body, boundary)
    local models, delimiter = {}, "\r\n--" .. boundary
    local _, at = assert(find(body, "--" .. boundary, 1, true))
    while sub(body, at + 1, at + 2) ~= "--" do
        local finish, next_at = assert(find(body, delimiter, at + 1, true))
        local part = sub(body, at + 1, math.min(finish - 1, at + MAX_HEADERS))
        local headers, value = match(part, "^(.-\r\n)\r\n(.*)")
        if headers and find(headers, ';%s?name="?model"?[;%s]') then
            assert(#models == 0)
            models[#models + 1] = value
        end
        at = next_at
    end
    return models
end

-- As in a URL, so that any name is one harmless word in the configuration and in the log.
local function quote(name)
    return (sub(name, 1, MAX_NAME):gsub("[^A-Za-z0-9_.~/:@-]", function(one)
        return string.format("%%%02X", byte(one))
    end))
end

core.register_converters("quote", quote)

core.register_action("read_body", { "http-req" }, function(txn, balance)
    local body, kind = txn.sf:req_body(), sub(txn.sf:req_fhdr("content-type"), 1, MAX_HEADERS)
    local boundary = find(kind:lower(), "^multipart/") and match(kind, 'boundary="?([^";]+)')
    local is_read, models, conversation
    if boundary then
        is_read, models = pcall(read_multipart, body, sub(boundary, 1, 70))
    else
        is_read, models, conversation = pcall(read_json, body, balance == "affinity")
    end
    if is_read and #models == 1 and models[1] ~= "" then
        txn:set_var("txn.asked", quote(models[1]))
    end
    if conversation then
        txn:set_var("txn.conversation", txn.c:xxh64(conversation))
    end
end, 1)
