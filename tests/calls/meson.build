calls_env = {'ASAN_OPTIONS': 'detect_leaks=0'}
if get_option('b_sanitize') != 'none'
  calls_env += {'TEST_SANITIZED': '1'}
endif

plug_in = shared_module('plug_in', 'plug_in.c', override_options: ['b_sanitize=none'])

foreach subject : ['binding', 'faults', 'kernels_part']
  program = executable('test_' + subject, 'test_@0@.c'.format(subject),
    include_directories: lib_includes,
    dependencies: behaviour_support)
  foreach transport, env : default_env
    test('calls-@0@-@1@'.format(subject.replace('_', '-'), transport), program,
      env: calls_env + env + (transport == 'verbs' ? {'TEST_SAMPLE': '1'} : {}),
      depends: [librspreload, plug_in],
      suite: transport == 'verbs' ? 'verbs' : 'host',
      timeout: 300)
  endforeach
endforeach

restarts = executable('test_restarts', 'test_restarts.c',
  include_directories: public_includes,
  link_with: librdmacm,
  dependencies: test_support)
test('calls-restarts-shm', restarts, env: calls_env, suite: ['host', 'quick'])
test('calls-restarts-verbs', restarts, env: calls_env + {'RSPRELOAD_VIA': 'verbs'}, suite: 'verbs',
  timeout: 120)

test('calls-exports', python,
  args: [files('test_exports.py'), librspreload, cc.cmd_array()],
  suite: ['host', 'quick'])

# A sanitizer's runtime has to come first, and maps far more than we do.
if get_option('b_sanitize') == 'none'
  neighbours = [shared_module('static_tls', 'static_tls.c')]
  foreach name : ['read', 'poll']
    neighbours += shared_module('wraps_' + name, 'interposer.c',
      c_args: '-DNAME=' + name,
      dependencies: cc.find_library('dl', required: false))
  endforeach
  test('calls-neighbours', python,
    args: [files('test_neighbours.py'), librdmacm, neighbours],
    env: {'TEST_PRELOAD': test_preload},
    depends: librspreload,
    suite: 'host',
    timeout: 120)
endif
