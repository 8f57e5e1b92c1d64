model = files('test_lease.py')

# No code of ours runs here, so a sanitizer would add nothing.
if get_option('b_sanitize') == 'none'
  test('model', python, args: model, env: test_env, suite: 'host', timeout: 400)
  test('model-long', python,
    args: model,
    env: test_env + {'TEST_LONG': '1'},
    suite: ['host', 'long'],
    timeout: 3000)
endif
