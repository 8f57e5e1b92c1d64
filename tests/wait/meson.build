test('wait-service',
  executable('test_service', 'test_service.c',
    dependencies: [test_support, lib_internal_dep],
    link_args: '-Wl,--wrap=pthread_create'),
  suite: ['host', 'quick'])
