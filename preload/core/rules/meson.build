rules_sources = files(
  'bundle.c',
  'files.c',
  'key.c',
  'load.c',
  'match.c',
  'network.c',
  'parse.c',
  'ports.c',
  'programs.c',
  'text.c',
  'upstream.c',
)
