# It makes builds of its own, to which a sanitizer here would add nothing.
if get_option('b_sanitize') == 'none'
  test('install', python, args: files('test_install.py'), env: test_env, suite: 'host', timeout: 900)
  test('install-daemons', python, args: files('test_daemons.py'), env: test_env, suite: 'host', timeout: 120)
  test('install-in-lab', python,
    args: files('test_in_lab.py'),
    env: test_env,
    suite: ['host', 'long'],
    timeout: 2400)
endif
