lib_sources += files('blocking.c', 'descriptor.c', 'endpoint.c', 'epoll_fired.c', 'epoll_gather.c',
  'epoll_kick.c', 'epoll_members.c', 'epoll_set.c', 'epoll_wait.c', 'own_errors.c', 'poll.c',
  'proxy_poll.c', 'select.c', 'service.c', 'source.c', 'spin.c', 'wait.c', 'waiter.c')
