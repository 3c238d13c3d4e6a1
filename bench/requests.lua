-- For wrk: requests with a client's usual headers, over many paths, so that no proxy can answer from memory.
local requests, turn = {}, 0

function init()
   wrk.headers["User-Agent"] = "bench/1.0"
   wrk.headers["Accept"] = "*/*"
   wrk.headers["Accept-Encoding"] = "gzip, deflate"
   for n = 1, 10000 do
      requests[n] = wrk.format("GET", "/small/" .. n)
   end
end

function request()
   turn = turn % #requests + 1
   return requests[turn]
end
