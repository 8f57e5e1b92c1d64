foreach name : ['bare_ring', 'crowd', 'other_calls', 'start_up']
  executable(name, name + '.c', dependencies: threads)
endforeach

test('costs', python,
  args: files('test_costs.py'),
  env: test_env,
  suite: ['host'],
  timeout: 180)
