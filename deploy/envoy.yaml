# Envoy in front of two replicas on this host: envoy -c deploy/envoy.yaml
#
#             grpc   http  admin
# Envoy       50051  8080
# replica 1   50052  8081  9465
# replica 2   50053  8082  9466
#
# Give each replica `shutdown_delay: 2s` or more, so that a health check fails before it stops.
# Configure tenants before you move a listener off loopback: a replica cannot tell that you have.
# Envoy's own admin port is left off: it asks for no key, and any web page could post /quitquitquit.

static_resources:
  listeners:
    - name: http
      address: {socket_address: {address: 127.0.0.1, port_value: 8080}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: http
                stream_idle_timeout: 0s # Bulk work may be queued for longer than the default 5 minutes.
                route_config:
                  virtual_hosts:
                    - name: http
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: http
                            timeout: 0s # The default would cut each reply at 15 s.
                            # Retry only calls that no replica has seen, so that nothing runs twice.
                            retry_policy: &retry_policy
                              retry_on: connect-failure,refused-stream,reset-before-request
                              num_retries: 2
                http_filters: &http_filters
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

    - name: grpc
      address: {socket_address: {address: 127.0.0.1, port_value: 50051}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: grpc
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: grpc
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: grpc, timeout: 0s, retry_policy: *retry_policy}
                http_filters: *http_filters

  clusters:
    - name: http
      lb_policy: LEAST_REQUEST
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 60s} # A replica closes an idle one at 75 s.
          explicit_http_config: {http_protocol_options: {}}
      # The gateway queues and sheds by class. Envoy's defaults would refuse any call past 1,024.
      circuit_breakers: &circuit_breakers
        thresholds:
          - max_connections: 100000
            max_pending_requests: 100000
            max_requests: 100000
            max_retries: 100000
      health_checks: &health_checks
        - http_health_check: {path: "/readyz?backends=ignore"}
          interval: 0.5s
          no_traffic_interval: 0.5s
          timeout: 2s
          healthy_threshold: 1
          unhealthy_threshold: 2 # For timeouts. A draining replica's 503 counts at once.
      load_assignment:
        cluster_name: http
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address: {socket_address: {address: 127.0.0.1, port_value: 8081}}
                  health_check_config: {port_value: 9465}
              - endpoint:
                  address: {socket_address: {address: 127.0.0.1, port_value: 8082}}
                  health_check_config: {port_value: 9466}

    - name: grpc
      lb_policy: LEAST_REQUEST
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      circuit_breakers: *circuit_breakers
      health_checks: *health_checks
      load_assignment:
        cluster_name: grpc
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address: {socket_address: {address: 127.0.0.1, port_value: 50052}}
                  health_check_config: {port_value: 9465}
              - endpoint:
                  address: {socket_address: {address: 127.0.0.1, port_value: 50053}}
                  health_check_config: {port_value: 9466}
