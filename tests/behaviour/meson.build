test_includes = include_directories('..')
errand_sources = [files('errand.c'), seeded_source]

# Programs that the tests start, with or without the preload and a sanitizer's runtime.
unsanitized = ['b_sanitize=none']
other_programs = [
  executable('talker', 'talker.c', seeded_source,
    include_directories: test_includes,
    override_options: unsanitized),
  executable('holder', 'holder.c', errand_sources,
    include_directories: test_includes,
    override_options: unsanitized),
  executable('static_holder', 'holder.c', errand_sources,
    include_directories: test_includes,
    link_args: '-static',
    override_options: unsanitized + ['b_pie=false']),
]

behaviour_support = declare_dependency(
  link_with: static_library('behaviour', 'common.c', 'spawns.c', dependencies: pair_support),
  dependencies: [pair_support, cc.find_library('dl', required: false)])

ways = static_library('ways', 'errand.c', 'ring.c',
  'ways_of_executing.c', 'ways_of_forking.c', 'ways_within_a_process.c',
  dependencies: behaviour_support)

subjects = {
  'calls': {'suites': ['quick']},
  'carried_options': {},
  'descriptors': {'suites': ['quick']},
  'ending': {},
  'hand_back': {
    'libraries': ways,
    'verbs_env': {'TEST_SAMPLE': '1'},
  },
  'liburing': {'dependencies': dependency('liburing', static: true)},
  'mixes': {'verbs_env': {'TEST_SAMPLE': '1'}},
  'options': {},
  'processes': {'libraries': shared_library('neighbours', 'early.c', 'libuv.c')},
  'shared_liburing': {'dependencies': dependency('liburing', static: false)},
  'signals': {'suites': ['quick']},
  'threads': {'suites': ['quick', 'tsan']},
  'waiting': {'suites': ['quick', 'tsan']},
}

# The leak checker cannot follow a fork of a process with threads.
common_env = {'ASAN_OPTIONS': 'detect_leaks=0'}

# Under a sanitizer, what takes long is sampled.
sampled = get_option('b_sanitize') == 'none' ? {} : {'TEST_SAMPLE': '1'}

# Each runs on the kernel too, which checks what it expects.
programs = {}
foreach subject, details : subjects
  program = executable('test_' + subject, 'test_@0@.c'.format(subject), details.get('sources', []),
    include_directories: lib_includes,
    link_with: details.get('libraries', []),
    dependencies: [behaviour_support, details.get('dependencies', [])])
  programs += {subject: program}
  foreach transport, suites : {
    'tcp': ['host'],
    'shm': ['host'] + details.get('suites', []),
    'verbs': ['verbs'] + ('tsan' in details.get('suites', []) ? ['tsan'] : []),
  }
    test('behaviour-@0@-@1@'.format(subject.replace('_', '-'), transport), program,
      env: common_env + lane_env[transport] + details.get(transport + '_env', {}),
      depends: [librspreload, other_programs],
      suite: suites,
      timeout: 300)
  endforeach
  test('behaviour-@0@-shm-defaults'.format(subject.replace('_', '-')), program,
    env: common_env + default_env['shm'] + sampled,
    depends: [librspreload, other_programs],
    suite: 'host',
    timeout: 300)
  test('behaviour-@0@-verbs-defaults'.format(subject.replace('_', '-')), program,
    env: common_env + default_env['verbs'],
    depends: [librspreload, other_programs],
    suite: subject == 'descriptors' ? ['verbs'] : ['verbs', 'long'],
    timeout: 1200)
endforeach

# These run only at default settings, and on verbs only a sample unless asked. Firewall rules and
# cgroups of a whole host are changed only in the lab, where suite two-hosts always runs.
foreach subject, lab_suite : {
  'buffers': 'verbs',
  'cut_off': 'two-hosts',
  'limits': 'verbs',
  'returning': 'verbs',
  'stopped': 'verbs',
}
  program = executable('test_' + subject, 'test_@0@.c'.format(subject),
    include_directories: lib_includes,
    link_with: ways,
    dependencies: behaviour_support)
  programs += {subject: program}
  foreach name, details : {
    'tcp': [default_env['tcp'] + sampled, ['host']],
    'shm': [default_env['shm'] + sampled, ['host']],
    'verbs': [default_env['verbs'] + {'TEST_SAMPLE': '1'}, [lab_suite]],
    'verbs-all': [default_env['verbs'], [lab_suite, 'long']],
  }
    test('behaviour-@0@-@1@'.format(subject.replace('_', '-'), name), program,
      env: common_env + details[0],
      depends: [librspreload, other_programs],
      suite: details[1],
      timeout: name == 'verbs-all' ? 1800 : 400)
  endforeach
endforeach

foreach transport, env : default_env
  test('behaviour-cgroup-' + transport, programs['limits'],
    env: common_env + env + {'TEST_CGROUP': '1'},
    depends: librspreload,
    suite: ['two-hosts', 'long'],
    timeout: 300)
endforeach

# How threads sleep and wake, also at default settings.
foreach subject : ['order', 'sleepers']
  program = executable('test_' + subject, 'test_@0@.c'.format(subject), dependencies: behaviour_support)
  foreach name, details : {
    'tcp': [lane_env['tcp'], ['host']],
    'shm': [lane_env['shm'], ['host', 'tsan']],
    'shm-defaults': [default_env['shm'], ['host']],
    'verbs': [default_env['verbs'], ['verbs', 'tsan']],
  }
    test('behaviour-@0@-@1@'.format(subject, name), program,
      env: common_env + details[0],
      depends: librspreload,
      suite: details[1],
      timeout: 300)
  endforeach
endforeach

reuse = executable('test_reuse', 'test_reuse.c', dependencies: behaviour_support)
foreach transport, rules : {'tcp': '', 'shm': 'auto any *:*', 'verbs': 'auto any *:* via=verbs key=none'}
  test('behaviour-reuse-' + transport, reuse,
    env: common_env + lane_env[transport] + {'RSPRELOAD_RULES': rules},
    depends: librspreload,
    suite: {'tcp': ['host'], 'shm': ['host', 'tsan'], 'verbs': ['verbs', 'long']}[transport],
    timeout: 400)
endforeach

sparse = executable('test_sparse', 'test_sparse.c', dependencies: behaviour_support)
foreach transport, suites : {'shm': ['host'], 'verbs': ['verbs', 'long']}
  test('behaviour-sparse-' + transport, sparse,
    env: common_env + default_env[transport],
    depends: librspreload,
    suite: suites,
    timeout: 180)
endforeach

# Emulation is slow, so these two run only a sample of tholder tables on verbs unless asked.
foreach subject : ['hand_back', 'mixes']
  test('behaviour-@0@-verbs-all'.format(subject.replace('_', '-')), programs[subject],
    env: common_env + lane_env['verbs'],
    depends: [librspreload, other_programs],
    suite: ['verbs', 'long'],
    timeout: 1200)
endforeach

test('behaviour-liburing-files', programs['liburing'],
  env: common_env + lane_env['shm'] + {'RSPRELOAD_IO_URING': 'files'},
  depends: librspreload,
  suite: ['host', 'quick'])

test('behaviour-symbols', python,
  args: [files('test_symbols.py'), librspreload, lib_internal, preload_internal],
  suite: ['host', 'quick'])

# A sanitizer's runtime makes calls of its own, which these filters would kill.
if get_option('b_sanitize') == 'none'
  filtered = executable('filtered', 'filtered.c')
  foreach transport, suites : {'shm': ['host'], 'verbs': ['verbs', 'long']}
    test('behaviour-filters-' + transport, python,
      args: files('test_filters.py'),
      env: test_env + {'TEST_TRANSPORT': transport},
      depends: [librspreload, filtered],
      suite: suites,
      timeout: 600)
  endforeach
endif
