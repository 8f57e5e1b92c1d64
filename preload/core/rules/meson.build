rules_sources = files(
  'key.c',
  'load.c',
  'match.c',
  'network.c',
  'parse.c',
  'ports.c',
  'text.c',
  'upstream.c',
)
