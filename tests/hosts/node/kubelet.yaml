apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
resolvConf: ""
tlsCertFile: /etc/cluster/certificate.pem
tlsPrivateKeyFile: /etc/cluster/key.pem
# Nothing outside the test host can reach it.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
runtimeRequestTimeout: 15m
localStorageCapacityIsolation: false
