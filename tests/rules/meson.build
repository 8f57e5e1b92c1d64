test('rules',
  executable('test_rules', 'test_rules.c', dependencies: [test_support, rules_and_status]),
  suite: ['host', 'quick'])
