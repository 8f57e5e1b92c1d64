socket_tests = files(
  'fixture.c', 'test_connection.c', 'test_datagram.c', 'test_stream.c', 'test_waiting.c')

rsocket_tests = executable('test_rsocket', socket_tests, 'test_extensions.c', 'test_trust.c',
  include_directories: public_includes,
  link_with: librdmacm,
  dependencies: test_support)

test('rsocket-shm', rsocket_tests, suite: ['host', 'quick'], timeout: 120)
# A forked child drops its parent's ids, which the leak checker would report.
test('rsocket-verbs', rsocket_tests,
  env: {'RSPRELOAD_VIA': 'verbs', 'ASAN_OPTIONS': 'detect_leaks=0'},
  suite: 'verbs',
  timeout: 300)

test('rsocket-expectations',
  executable('test_rsocket_on_kernel', socket_tests,
    c_args: '-DON_KERNEL',
    include_directories: public_includes,
    dependencies: test_support),
  suite: ['host', 'quick'])

test('rsocket-settings',
  executable('test_rsocket_settings', 'test_settings.c',
    dependencies: [test_support, lib_internal_dep]),
  suite: ['host', 'quick'])

patient_poll = shared_module('patient_poll', 'patient_poll.c',
  include_directories: public_includes,
  dependencies: cc.find_library('dl', required: false),
  override_options: ['b_sanitize=none'])

foreach name, how : {'shm': ['SharedMemory', 'host'], 'verbs': ['Verbs', 'two-hosts']}
  test('rsocket-programs-' + name, python,
    args: [files('test_programs.py'), how[0]],
    env: test_env,
    depends: [librdmacm, patient_poll],
    suite: how[1],
    timeout: 400)
endforeach
test('rsocket-riostream-100', python,
  args: [files('test_programs.py'), 'Verbs.test_riostream_reuses_its_buffer_at_once'],
  env: test_env + {'TEST_MIXED_RUNS': '100'},
  depends: librdmacm,
  suite: ['two-hosts', 'long'],
  timeout: 3000)
