{{- $config := include "laneway.config" . | fromYaml }}
{{- $scheme := include "laneway.adminScheme" $config | upper }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: 5
  strategy:
    {{- if include "laneway.hasClaim" . }}
    type: Recreate # The volume serves one pod at a time.
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "laneway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "laneway.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/restart-keys: {{ include "laneway.restartChecksum" $config | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ include "laneway.stopSeconds" . }}
      {{- with include "laneway.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      # Kubernetes would fill in this older name itself, and keep it when the one above is removed.
      serviceAccount: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ include "laneway.watchedServices" . | fromJson | empty | not }}
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "laneway.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [serve, --config, /etc/laneway/laneway.yaml, --log-level, {{ .Values.logLevel }}]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.secrets.env }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # Ready with no backend up: requests must arrive to wake a pool, and a rollout must go on.
          readinessProbe:
            httpGet: {path: "/readyz?backends=ignore", port: admin, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since restarting a busy replica only loads the others.
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Whole folders: the kubelet never updates a file that is mounted alone.
          volumeMounts:
            - {name: config, mountPath: /etc/laneway, readOnly: true}
            - {name: state, mountPath: /var/lib/laneway}
            - {name: tmp, mountPath: /tmp}
            {{- if $config.admin }}
            - {name: admin-key, mountPath: /etc/laneway-admin, readOnly: true}
            {{- end }}
            {{- range $number, $name := .Values.secrets.files }}
            - {name: secret-{{ $number }}, mountPath: /etc/laneway-secrets/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "laneway.name" . }}}
        - name: state
          {{- if include "laneway.hasClaim" . }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "laneway.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if $config.admin }}
        - name: admin-key
          secret:
            secretName: {{ quote .Values.admin.existingSecret }}
            items: [{key: {{ .Values.admin.secretKey | default "key" | quote }}, path: key}]
        {{- end }}
        {{- range $number, $name := .Values.secrets.files }}
        - name: secret-{{ $number }}
          secret: {secretName: {{ quote $name }}}
        {{- end }}
