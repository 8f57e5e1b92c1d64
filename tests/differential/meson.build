differential = executable('differential', clock_source, 'actor.c', 'compare.c', 'main.c', 'round.c', 'sides.c', 'stage.c',
  include_directories: lib_includes)

foreach name, run : {
  'shm': [['host'], ['--rounds', '100']],
  'shm-defaults': [['host'], ['--defaults', '--seed', '500', '--rounds', '100']],
  'verbs': [['verbs'], ['--verbs', '--rounds', '25']],
  'verbs-defaults': [['verbs'], ['--verbs', '--defaults', '--seed', '500', '--rounds', '25']],
  'shm-long': [['host', 'long'], ['--seed', '1000', '--rounds', '1000000', '--seconds', '300']],
  'verbs-long': [['verbs', 'long'], ['--verbs', '--seed', '1000', '--rounds', '1000000', '--seconds', '300']],
  'shm-defaults-long': [['host', 'long'], ['--defaults', '--seed', '1000', '--rounds', '1000000', '--seconds', '300']],
  'verbs-defaults-long': [['verbs', 'long'], ['--verbs', '--defaults', '--seed', '1000', '--rounds', '1000000', '--seconds', '300']],
}
  test('differential-' + name, differential,
    args: ['--preload', test_preload, run[1]],
    # A forked child abandons what its parent's threads were using, which looks like a leak.
    env: {'ASAN_OPTIONS': 'detect_leaks=0'},
    depends: librspreload,
    suite: run[0],
    timeout: 400)
endforeach
