-- For wrk: every response must be the file that the first argument names.
function init(arguments)
  expected = assert(io.open(arguments[1], "rb")):read("*a")
end

function response(status, headers, body)
  if status ~= 200 or body ~= expected then
    io.stderr:write(string.format("wrong response: status %d, %d bytes\n", status, #(body or "")))
    os.exit(1)
  end
end
