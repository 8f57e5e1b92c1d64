test('status-table',
  executable('test_status_table', 'test_status_table.c',
    c_args: '-DRSPRELOAD="@0@"'.format(rspreload.full_path()),
    dependencies: [test_support, rules_and_status]),
  depends: rspreload,
  suite: ['host', 'quick'])

foreach name, suites : {
  'manual': ['host', 'quick'],
  'offline': ['host', 'quick'],
  'run': ['host', 'quick'],
  'status': ['host'],
  'verbs': ['verbs'],
}
  test('command-' + name, python,
    args: files('test_@0@.py'.format(name)),
    env: test_env,
    suite: suites,
    timeout: 180)
endforeach

test('command-services', python,
  args: files('test_services.py'),
  env: test_env,
  suite: 'host',
  timeout: 300)
test('command-services-verbs', python,
  args: [files('test_services.py'), 'Trees', 'Servers'],
  env: test_env + {'TEST_TRANSPORT': 'verbs'},
  suite: ['verbs', 'long'],
  timeout: 900)

# A sanitized preload needs a runtime that the README's commands do not load.
if get_option('b_sanitize') == 'none'
  test('command-readme', python,
    args: files('test_readme.py'),
    env: test_env,
    suite: 'host',
    timeout: 300)
endif

# The long runs make 1,000 rounds of off, on and reload, and the others 20.
foreach transport, suite : {'shm': 'host', 'verbs': 'verbs'}
  env = test_env + {'TEST_TRANSPORT': transport}
  test('command-orders-' + transport, python,
    args: files('test_orders.py'),
    env: env,
    suite: transport == 'shm' ? suite : [suite, 'long'],
    timeout: 900)
  test('command-rounds-' + transport, python,
    args: [files('test_orders.py'), '-k', 'rounds'],
    env: env + {'TEST_ROUNDS': '1000'},
    suite: [suite, 'long'],
    timeout: 3600)
endforeach
