lib_sources += files('blocking.c', 'descriptor.c', 'endpoint.c', 'epoll_members.c', 'epoll_wait.c',
  'own_errors.c', 'poll.c', 'select.c', 'service.c', 'source.c', 'wait.c', 'waiter.c')
