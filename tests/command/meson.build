test('ledger',
  executable('test_ledger', 'test_ledger.c',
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

# A sanitized preload needs a runtime that the README's commands do not load.
if get_option('b_sanitize') == 'none'
  test('command-readme', python,
    args: files('test_readme.py'),
    env: test_env,
    suite: 'host',
    timeout: 300)
endif
