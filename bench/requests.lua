-- For wrk: requests with a client's usual headers, over many paths, so that no proxy can answer from memory.
-- They are written out, because wrk.format would shuffle the headers.
local template = "GET /small/%d HTTP/1.1\r\nHost: %s\r\nUser-Agent: bench/1.0\r\nAccept: */*\r\n"
   .. "Accept-Encoding: gzip, deflate\r\nConnection: %s\r\n\r\n"
local requests, turn = {}, 0

function init()
   for n = 1, 10000 do
      requests[n] = template:format(n, wrk.headers["Host"], wrk.headers["Connection"] or "keep-alive")
   end
end

function request()
   turn = turn % #requests + 1
   return requests[turn]
end

function done(summary)
   print(string.format("Bytes per reply: %d", summary.bytes / summary.requests))
end
