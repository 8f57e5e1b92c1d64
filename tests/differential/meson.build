differential = executable('differential', 'actor.c', 'compare.c', 'draw.c', 'forced.c', 'main.c',
  'round.c', 'sides.c', 'stage.c', 'steps_of_custody.c', 'steps_of_traffic.c', 'steps_of_waiting.c',
  'warm_up.c', clock_source, firewall_source,
  include_directories: [lib_includes, include_directories('..')],
  dependencies: [threads, cc.find_library('dl', required: false)])

# Packets are lost over verbs only in suite two-hosts, where the firewall is the lab's own.
for_long = ['--seed', '1000', '--rounds', '1000000', '--seconds', '300']
foreach name, run : {
  'tcp': [['host'], 'none', ['--rounds', '40']],
  'shm': [['host'], test_preload, ['--rounds', '70']],
  'shm-defaults': [['host'], test_preload, ['--defaults', '--seed', '500', '--rounds', '70']],
  'verbs': [['verbs'], test_preload, ['--verbs', '--rounds', '20']],
  'verbs-defaults': [['two-hosts'], test_preload, ['--verbs', '--defaults', '--seed', '500', '--rounds', '20']],
  'tcp-long': [['host', 'long'], 'none', for_long],
  'shm-long': [['host', 'long'], test_preload, for_long],
  'verbs-long': [['verbs', 'long'], test_preload, ['--verbs', for_long]],
  'shm-defaults-long': [['host', 'long'], test_preload, ['--defaults', for_long]],
  'verbs-defaults-long': [['two-hosts', 'long'], test_preload, ['--verbs', '--defaults', for_long]],
}
  test('differential-' + name, differential,
    args: ['--preload', run[1], run[2]],
    # A forked child abandons what its parent's threads were using, which looks like a leak.
    env: {'ASAN_OPTIONS': 'detect_leaks=0'},
    depends: librspreload,
    suite: run[0],
    timeout: 400)
endforeach
