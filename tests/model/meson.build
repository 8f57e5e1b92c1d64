model = files('test_lease.py')

test('model', python, args: model, env: test_env, suite: 'host', timeout: 400)
test('model-long', python,
  args: model,
  env: test_env + {'TEST_LONG': '1'},
  suite: ['host', 'long'],
  timeout: 3000)
