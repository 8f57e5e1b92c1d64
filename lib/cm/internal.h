/* What the layers above need from the connection manager beyond its public calls. */
#pragma once

/*
 * Closes every device that no id and no rdma_get_devices() list uses. The next use opens it again,
 * with the credentials of that time. Call it only when nothing made on such a device is left.
 * A program that knows of RDMA may keep a context beyond its ids, so unless own_fd_claims_devices
 * is set this closes only devices that have been removed.
 */
void cm_close_idle_devices(void);
