-- For wrk, with two arguments: the file that every response must be, and how many to count.
function init(arguments)
  expected = assert(io.open(arguments[1], "rb")):read("*a")
  step = tonumber(arguments[2])
  count = 0
end

function response(status, headers, body)
  if status ~= 200 or body ~= expected then
    io.stderr:write(string.format("wrong response: status %d, %d bytes\n", status, #(body or "")))
    os.exit(1)
  end
  count = count + 1
  if count % step == 0 then
    io.stderr:write(string.format("round %d is done\n", count / step))
  end
end
