-- Synchronizes one relay's limiters. KEYS[1] holds the time of the first sync. Each other key is one limit: a hash
-- with a field for each relay, and one for the token bucket.
-- ARGV: the relay's id, the lease of its permits, the lifetime of its queue reservation and the time that relays need
-- to report their permits (all three in seconds), then 7 numbers for each limit.
-- Returns, for each limit, the permits granted and the milliseconds until the next token.
local relay_id, lease_seconds, reservation_seconds = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local clock = redis.call("TIME")
local now = clock[1] + clock[2] / 1e6
local results = {}

-- Empty state may mean that Redis lost its data, so grant no concurrency slot until every relay has reported.
redis.call("SET", KEYS[1], now, "NX")
local is_recovered = math.abs(now - tonumber(redis.call("GET", KEYS[1]))) > tonumber(ARGV[4])

for index = 1, #KEYS - 1 do
  local key, arguments = KEYS[index + 1], {}
  for position = 1, 7 do arguments[position] = tonumber(ARGV[4 + (index - 1) * 7 + position]) end
  local limit, rate, burst, held, waiting, rank, unused = unpack(arguments)

  local entries, fields = {}, redis.call("HGETALL", key)
  for position = 1, #fields, 2 do entries[fields[position]] = cmsgpack.unpack(fields[position + 1]) end
  local bucket, own_entry = entries.bucket or { tokens = burst, at = now }, entries[relay_id]
  entries.bucket, entries[relay_id] = nil, nil
  local since = (own_entry and own_entry.waiting > 0) and own_entry.since or now

  -- Reserve permits for other relays' higher-priority calls, and one for each relay that has waited longer.
  local total_held, reserved = held, 0
  for relay, other in pairs(entries) do
    if now - other.at > lease_seconds then
      redis.call("HDEL", key, relay)
    else
      total_held = total_held + other.held
      if other.waiting > 0 and now - other.at < reservation_seconds then
        if other.rank < rank then reserved = reserved + other.waiting
        elseif other.rank == rank and other.since < since then reserved = reserved + 1 end
      end
    end
  end

  local granted, next_token = waiting, 0
  if limit > 0 then granted = is_recovered and math.max(0, math.min(granted, limit - total_held - reserved)) or 0 end
  if rate > 0 then
    local tokens = math.min(burst, bucket.tokens + unused + (now - bucket.at) * rate)
    granted = math.max(0, math.min(granted, math.floor(tokens) - reserved))
    next_token = math.max(0, (1 - tokens + granted) / rate)
    redis.call("HSET", key, "bucket", cmsgpack.pack({ tokens = tokens - granted, at = now }))
  end
  if granted > 0 then since = now end
  local entry = { held = held + granted, waiting = waiting - granted, rank = rank, since = since, at = now }
  redis.call("HSET", key, relay_id, cmsgpack.pack(entry))
  redis.call("EXPIRE", key, math.ceil(lease_seconds + (rate > 0 and math.max(burst, 1) / rate or 0)))
  results[index] = { granted, math.floor(next_token * 1000) }
end
return results
